"""Helpers that open data files as datasets."""

from grpojob.data.dataset import RowDataset
from grpojob.data.readers.text_files import DEFAULT_READ_LIMITS
from grpojob_api.enums import Split
from tests.utils import tiny_models


def open_dataset(path, limits=DEFAULT_READ_LIMITS, **data):
    """Open `path` as the training source of a job whose `spec.data` has the fields `data`."""
    spec = tiny_models.build_spec(data={"train": {"path": str(path)}} | data)
    return RowDataset(spec.data, spec.data.train, Split.TRAIN, limits=limits)
