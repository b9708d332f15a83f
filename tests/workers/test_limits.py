"""The limits in docs/limits.md equal the code's, and input beyond them is rejected before the expensive work."""

import ast
import gzip
import json
import re
import time

import pyarrow
import pyarrow.parquet
import pytest

from grpojob.data.loader import PromptLoader
from grpojob.data.readers import text_files
from grpojob.data.readers.text_files import ReadLimits
from grpojob.entrypoints.manifest import load_manifest
from grpojob.errors import UserError
from grpojob.tokenization.chat_template import ChatTemplate
from grpojob.tokenization.multimodal import open_images
from tests.utils import tiny_models
from tests.utils.data_files import open_dataset

UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "Mi": 1 << 20, "Ki": 1 << 10, "million": 10**6}
SOURCE_ROOTS = ("workers/grpojob", "operator", "api")


def read_constant(reference):
    """Evaluate `file.py:NAME` from the source, as importing some modules would need Ray or vLLM."""
    relative_path, name = reference.split(":")
    (path,) = (path for root in SOURCE_ROOTS if (path := tiny_models.REPOSITORY_ROOT / root / relative_path).exists())
    constants = {}
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.Assign) and name in re.findall(r"\w+", ast.unparse(statement.targets[0])):
            exec(ast.unparse(statement), constants)
    assert name in constants, f"{path} does not define {name}"
    return constants[name]


def test_documented_limits_equal_the_constants():
    lines = (tiny_models.REPOSITORY_ROOT / "docs/limits.md").read_text().partition("\n## ")[0].splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")][2:]
    documented = {}
    for _, value, _, reference in (row for row in rows if not row[0].startswith("**")):
        magnitude, unit = re.match(r"([\d,.e]+) ?(\w*)", value).groups()
        documented[reference.strip("`")] = float(magnitude.replace(",", "")) * UNITS.get(unit, 1)
    assert documented and documented == {reference: read_constant(reference) for reference in documented}


def build_merge_bomb():
    lines = (f"a{index + 1}: &a{index + 1} {{<<: [{', '.join([f'*a{index}'] * 8)}]}}\n" for index in range(30))
    return "a0: &a0 {key: 1}\n" + "".join(lines)


@pytest.mark.parametrize(
    ("build_text", "message"),
    [
        (build_merge_bomb, "keys and values"),
        (lambda: "".join(f"key{index}: 1\n" for index in range(220_000)), "keys and values"),
        (lambda: f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 10_000}]", "expands to over 3 MiB"),
        (lambda: "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "nested over"),
        (lambda: "# comment\n" * 280_000, "contains 0"),
    ],
    ids=["merges", "flat", "aliased text", "aliased nesting", "comments"],
)
def test_oversized_manifest_is_rejected_within_a_second(tmp_path, build_text, message):
    (tmp_path / "job.yaml").write_text(build_text())
    start_time = time.thread_time()
    with pytest.raises(UserError, match=message):
        load_manifest(tmp_path / "job.yaml")
    assert time.thread_time() - start_time < 1


@pytest.mark.parametrize("name", ["rows.jsonl.gz", "rows.json.zst", "rows.csv.zst"])
def test_decompression_bomb_is_rejected(tmp_path, name):
    member = pyarrow.compress(b"\n" * (8 << 20), text_files.CODECS[(tmp_path / name).suffix], asbytes=True)
    (tmp_path / name).write_bytes(member * 128)
    with pytest.raises(UserError, match="expands to over 250 times its size"):
        open_dataset(tmp_path / name)


def test_parquet_bomb_is_rejected_and_a_small_repetitive_file_is_not(tmp_path):
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["x" * (2 << 20)]}), path, compression="zstd")
    assert len(open_dataset(path)) == 1
    with pytest.raises(UserError, match="expands to over"):
        open_dataset(path, limits=ReadLimits(ratio_exempt_bytes=1 << 20))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", b'\n{"prompt": "%s"}' % (b"x" * 1000)),
        ("rows.jsonl.gz", gzip.compress(b'\n{"prompt": "%s"}' % (b"x" * 1000), mtime=0)),
        ("rows.csv", b"prompt,answer\n" + b'"x\n",' * 1000),
    ],
    ids=["jsonl", "gzip", "csv"],
)
def test_oversized_row_is_rejected(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match="line 2: the row is over 1,000 characters"):
        open_dataset(tmp_path / name, limits=ReadLimits(max_row_characters=1000))


def test_csv_row_of_too_many_lines_is_rejected(tmp_path):
    (tmp_path / "rows.csv").write_text('prompt\n"a' + "\n" * 9 + '"\n"b' + "\n" * 10 + '"\n')
    with pytest.raises(UserError, match=r"line 12: .* still open after 10 lines"):
        open_dataset(tmp_path / "rows.csv", limits=ReadLimits(max_row_lines=10))


@pytest.mark.parametrize("template", ["%s", "[%s]"], ids=["lines", "list"])
def test_json_is_accepted_up_to_the_depth_limit(tmp_path, template):
    def write_row(depth):
        nested = "[" * (depth - 1) + "]" * (depth - 1)
        (tmp_path / "rows.json").write_text(template % f'{{"prompt": "Hi", "extra": {nested}}}')
        return tmp_path / "rows.json"

    assert open_dataset(write_row(100))[0].prompt == "Hi"
    for depth in (101, 1_000_000):
        with pytest.raises(UserError, match="nested over 100 levels"):
            open_dataset(write_row(depth))


def test_deep_json_inside_a_cell_is_rejected(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hi", "tools": "[" * 500 + "]" * 500}))
    with pytest.raises(UserError, match="line 1: the value is nested over 100 levels"):
        open_dataset(tmp_path / "rows.jsonl")


def test_huge_prompt_is_dropped_without_being_tokenized(tmp_path, tiny_llama, monkeypatch):
    encode = ChatTemplate.encode
    lengths = []

    def record_lengths(chat_template, texts, **options):
        lengths.extend(map(len, texts))
        return encode(chat_template, texts, **options)

    monkeypatch.setattr(ChatTemplate, "encode", record_lengths)
    path = tiny_models.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "word " * 4_000_000}, {"prompt": "Hi"}])
    loader = PromptLoader(
        tiny_models.build_spec(model={"name": str(tiny_llama)}, data={"train": {"path": str(path)}}), []
    )
    assert loader.first_prompt.row.id == 1 and sum(lengths) < 50_000


@pytest.mark.parametrize(
    ("side_length", "count", "message"),
    [
        (8001, 1, "over 64,000,000 pixels"),
        (13_000, 1, "over 64,000,000"),
        (20_000, 1, "over 64,"),
        (7000, 3, "in total"),
    ],
)
def test_oversized_image_is_rejected_from_its_header(side_length, count, message):
    with pytest.raises(ValueError, match=message):
        open_images(
            [b"P4 %d %d\n" % (side_length, side_length)] * count
        )  # a PBM header without pixels, which could not be decoded
