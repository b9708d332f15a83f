"""Time and peak memory to open a training file, and time to read random rows of it.

Each measurement runs in a new process. Usage: python benchmarks/data.py
"""

import csv
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RANDOM_ROW_COUNT = 1024
WORDS = [f"{random.Random(index).getrandbits(20):x}" for index in range(4000)]


def generate_plain_rows(row_count: int) -> Iterator[dict[str, Any]]:
    """Yield rows of about GSM8K's size: 240 characters of question and 280 of answer."""
    generator = random.Random(0)
    for index in range(row_count):
        yield {
            "prompt": " ".join(generator.choices(WORDS, k=40)),
            "answer": " ".join(generator.choices(WORDS, k=45)) + f"\n#### {index}",
        }


def generate_verl_rows(row_count: int) -> Iterator[dict[str, Any]]:
    """Yield the same rows in verl's layout."""
    for index, row in enumerate(generate_plain_rows(row_count)):
        yield {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "data_source": "openai/gsm8k",
            "reward_model": {"style": "rule", "ground_truth": str(index)},
            "extra_info": {"index": index, "answer": row["answer"]},
        }


def write_file(path: Path, row_count: int) -> None:
    """Write `row_count` rows in the format that the suffix of `path` names."""
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(generate_verl_rows(row_count))), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows(
                [["prompt", "answer"], *(row.values() for row in generate_plain_rows(row_count))]
            )
        else:
            file.writelines(json.dumps(row) + "\n" for row in generate_plain_rows(row_count))


def measure_file(path: Path) -> None:
    """Open `path`, read random rows, and print the times and the peak resident memory."""
    from grpojob.data.dataset import RowDataset
    from grpojob_api.enums import Split
    from grpojob_api.spec.data import DataSpec, TrainingSource

    source = TrainingSource(path=str(path))
    start_time = time.perf_counter()
    dataset = RowDataset(DataSpec(train=source), source, Split.TRAIN)
    open_seconds = time.perf_counter() - start_time
    start_time = time.perf_counter()
    for index in random.Random(0).choices(range(len(dataset)), k=RANDOM_ROW_COUNT):
        dataset[index]
    read_seconds = time.perf_counter() - start_time
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(
        f"{path.suffix:9}{len(dataset):>10,} rows {path.stat().st_size >> 20:>4} MiB: {open_seconds:4.1f} s, "
        f"peak {peak_mib} MiB; {RANDOM_ROW_COUNT:,} random rows in {read_seconds:.2f} s"
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", name, row_count]:
            write_file(Path(name), int(row_count))
        case ["measure", name]:
            measure_file(Path(name))
        case _:
            with tempfile.TemporaryDirectory() as directory:
                for suffix in ("jsonl", "csv", "parquet"):
                    path = f"{directory}/rows.{suffix}"
                    for row_count in ("100000", "1000000"):
                        subprocess.run([sys.executable, __file__, "write", path, row_count], check=True)
                        subprocess.run([sys.executable, __file__, "measure", path], check=True)
