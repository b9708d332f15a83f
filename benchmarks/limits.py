"""Measure the CPU time and peak memory of rejecting input that exceeds a limit, each in a new process.

Usage: python benchmarks/limits.py
"""

import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow

MIB = 1 << 20
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build_bomb(codec: str, unit: bytes) -> bytes:
    """Return concatenated frames that expand to 8 GiB."""
    return pyarrow.compress(unit * (8 * MIB // len(unit)), codec, asbytes=True) * 1024


def build_merge_bomb() -> bytes:
    """Return YAML whose 30 nested merge keys expand exponentially."""
    lines = (f"a{index + 1}: &a{index + 1} {{<<: [{', '.join([f'*a{index}'] * 8)}]}}\n" for index in range(30))
    return ("a0: &a0 {key: 1}\n" + "".join(lines)).encode()


def build_large_png() -> bytes:
    """Return a small PNG file of 169 million pixels."""
    from PIL import Image

    file = io.BytesIO()
    Image.new("1", (13_000, 13_000)).save(file, "png")
    return file.getvalue()


def build_parquet_bomb() -> bytes:
    """Return a small Parquet file with a 200 MiB cell."""
    from pyarrow import parquet

    file = io.BytesIO()
    parquet.write_table(pyarrow.table({"prompt": ["x" * 200 * MIB]}), file, compression="zstd")
    return file.getvalue()


INPUTS: dict[str, Callable[[], bytes]] = {
    "merges.yaml": build_merge_bomb,
    "flat.yaml": lambda: b"".join(b"key%d: 1\n" % index for index in range(220_000)),
    "unknown-keys.yaml": lambda: b"".join(b"key%d: 1\n" % index for index in range(9_900)),
    "nesting.yaml": lambda: b"- " * MIB,
    "newlines.jsonl.gz": lambda: build_bomb("gzip", b"\n"),
    "rows.jsonl.zst": lambda: build_bomb("zstd", b'{"prompt": "a"}\n'),
    "list.json.zst": lambda: build_bomb("zstd", b"[[],[]],"),
    "cell.csv.gz": lambda: build_bomb("gzip", b"x"),
    "cell.parquet": build_parquet_bomb,
    "line.jsonl": lambda: ("\N{GRINNING FACE}" + "x" * 4095).encode() * 50_000,
    "cell.csv": lambda: b'prompt,answer\n"' + b"a line of a cell that is never closed\n" * 5_000_000,
    "newlines.csv": lambda: b'prompt,answer\n"' + b"\n" * 100 * MIB,
    "columns.csv": lambda: b"a," * 20 * MIB,
    "nesting.jsonl": lambda: b'{"a":' * 4 * MIB,
    "prompt.jsonl": lambda: json.dumps({"prompt": "word " * 4_000_000}).encode(),
    "image.png": build_large_png,
}


def measure_rejection(path: Path) -> None:
    """Print the cost of rejecting `path`. The time excludes imports and loading the tokenizer."""
    from grpojob.data.dataset import RowDataset
    from grpojob.entrypoints.manifest import load_manifest
    from grpojob.errors import UserError
    from grpojob.tokenization.multimodal import open_images
    from grpojob_api.enums import Split
    from grpojob_api.spec.data import DataSpec, TrainingSource

    if path.name == "prompt.jsonl":
        from grpojob.data.prompts import build_prompts
        from grpojob.tokenization.model_info import load_model_info
        from grpojob.tokenization.template_loader import load_template_and_parser
        from grpojob.utils.hub import hide_torch_from_transformers
        from grpojob_api.spec.model import ModelSpec

        hide_torch_from_transformers(ModelSpec(name=_MODEL))
        chat, _ = load_template_and_parser(load_model_info(ModelSpec(name=_MODEL)), {}, None, has_agent=False)
    source = TrainingSource(path=str(path))
    start_time = time.process_time()
    try:
        if path.suffix == ".yaml":
            load_manifest(path)
        elif path.suffix == ".png":
            open_images([path.read_bytes()])
        else:
            rows = RowDataset(DataSpec(train=source), source, Split.TRAIN)
            if not build_prompts([rows[0]], chat, [], 131_072, None):
                raise UserError("dropped")
        outcome = "ACCEPTED"
    except (UserError, ValueError) as error:
        outcome = str(error).removeprefix(str(path)).splitlines()[0][:70]
    elapsed_seconds = time.process_time() - start_time
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{path.name:18} {elapsed_seconds:5.2f} s {peak_mib:5} MiB  {outcome}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", name]:
            Path(name).write_bytes(INPUTS[Path(name).name]())
        case ["measure", name]:
            measure_rejection(Path(name))
        case _:
            for name in INPUTS:
                with tempfile.TemporaryDirectory() as directory:
                    for action in ("write", "measure"):
                        subprocess.run([sys.executable, __file__, action, f"{directory}/{name}"], check=True)
