"""The roles and values of a row's columns, across file formats and Python libraries."""

import csv
import json
import math
import pickle
import shutil
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from grpojob import notebook
from grpojob.data.images import read_image
from grpojob.data.loader import PromptLoader
from grpojob.data.python_values import write_rows
from grpojob.entrypoints.manifest import load_manifest
from grpojob.errors import UserError
from grpojob.process_pool.user_code import load_object
from grpojob.tokenization.multimodal import open_images
from tests.utils import tiny_models
from tests.utils.chat_templates import TEMPLATE_FAMILIES
from tests.utils.data_files import open_dataset

CHAT = [{"role": "system", "content": "Don't guess."}, {"role": "user", "content": 'Say "hi"'}]
FUNCTION = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {"a": {}}}}
TOOL = {"type": "function", "function": FUNCTION}


@pytest.fixture
def load_rows(tmp_path):
    return lambda *records, **data: open_dataset(tiny_models.write_jsonl(tmp_path / "rows.jsonl", records), **data)


@pytest.fixture
def create_loader(tmp_path):
    model_directory = TEMPLATE_FAMILIES["qwen3"].save(tmp_path / "model")

    def load(record, tools=()):
        path = tiny_models.write_jsonl(tmp_path / "rows.jsonl", [record])
        data = {"train": {"path": str(path)}, "maxPromptTokens": 2000}
        return PromptLoader(tiny_models.build_spec(model={"name": str(model_directory)}, data=data), [*tools])

    return load


@settings(max_examples=40, derandomize=True)
@given(st.lists(st.text(' \t\n",;0.5a\u2028', max_size=6), min_size=1, max_size=4))
def test_csv_cells_round_trip_independently_of_other_rows(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    records = [{"answer": cell, "prompt": f"{cell}?", "code": f"    {cell}"} for cell in cells]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([records[0].keys(), *(record.values() for record in records)])
    assert [row.columns for row in open_dataset(path)] == records


def test_quoted_tsv_cell_may_hold_tab_indented_code(tmp_path):
    (tmp_path / "rows.tsv").write_text('answer\tprompt\n1\t"def f():\n\treturn 1"\n')
    assert [row.prompt for row in open_dataset(tmp_path / "rows.tsv")] == ["def f():\n\treturn 1"]


@pytest.mark.parametrize("serialize", [json.dumps, repr], ids=["json", "pandas"])
def test_structured_columns_are_decoded_from_csv(tmp_path, serialize):
    record = {
        "prompt": CHAT,
        "tools": [TOOL],
        "reward_model": {"ground_truth": "4"},
        "extra_info": {"index": 1},
        "sampling": {"topK": 3},
    }
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([record.keys(), map(serialize, record.values())])
    (row,) = open_dataset(tmp_path / "rows.csv")
    assert (row.messages, row.tools, row.label, row.sampling) == (CHAT, [TOOL], "4", {"topK": 3})
    assert row.columns["extra_info"] == {"index": 1}


@pytest.mark.parametrize("text", ["[1, 2]", '[{"type": "cat"}]', '[{"role": "user"}] is what?', "{x}", " [INST]"])
def test_text_that_is_not_a_message_list_stays_text(load_rows, text):
    assert load_rows({"prompt": text})[0].prompt == text


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'prompt,answer\n    return 1, 2.50\n"  Two", "a, b"\n', "a6cfdec70ec0"),
        ("b.csv", "prompt;answer\nOne;2,5\n12;\n", "5ea967fef54f"),
        ("c.jsonl", json.dumps({"prompt": json.dumps(CHAT), "answer": [1.0]}), "5e7ea18a383e"),
        ("d.jsonl", json.dumps({"prompt": 7, "responses_create_params": {"input": CHAT}}), "d9228771ad7c"),
        ("e.jsonl", json.dumps({"responses_create_params": {"input": CHAT}}), "17aee756c363"),
    ],
    ids=["indented", "decimal comma", "json text", "prompt and input", "input"],
)
def test_fingerprint_equals_the_one_in_format_1_run_directories(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert open_dataset(tmp_path / name).fingerprint[:12] == expected


def test_parquet_values_keep_their_published_types(tmp_path):
    float32 = pyarrow.float32()
    columns = {
        "prompt": pyarrow.array([[json.dumps(message) for message in CHAT]]),
        "answer": pyarrow.array([3.14], float32),
        "extra_info": pyarrow.array([{"targets": [0.1, None]}], pyarrow.struct({"targets": pyarrow.list_(float32)})),
        "tests": pyarrow.array(['{"a": [1]}'], pyarrow.json_()),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    (row,) = open_dataset(tmp_path / "rows.parquet")
    assert (row.messages, row.label) == (CHAT, 3.14)
    assert (row.columns["extra_info"], row.columns["tests"]) == ({"targets": [0.1, None]}, {"a": [1]})


def test_column_names_and_roles_ignore_case_and_spaces(load_rows):
    (row,) = load_rows({"Prompt": [{"role": "User ", "content": "Hi"}], "Data Source": " math "})
    assert (row.messages, row.data_source) == ([{"role": "user", "content": "Hi"}], "math")


@pytest.mark.parametrize(
    "tools",
    [
        [TOOL],
        [FUNCTION],
        [json.dumps(TOOL)],
        [{"name": "add", "description": "Add.", "input_schema": FUNCTION["parameters"]}],
    ],
)
def test_tools_column_is_read_in_every_format(load_rows, tools):
    rows = load_rows({"prompt": "Hi", "tools": tools})
    assert (rows[0].tools, rows.unused_inputs) == ([TOOL], {})


@pytest.mark.parametrize("job_tools", [[], [TOOL]])
def test_tools_column_reaches_the_model_once(create_loader, job_tools):
    loader = create_loader({"prompt": "Hi", "tools": [TOOL]}, job_tools)
    assert loader.model.decode(loader.first_prompt.tokens.tolist()).count('"Add."') == 1


def test_responses_items_become_chat_messages(load_rows):
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"role": "user", "content": "Add."},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Two calls."}], "encrypted_content": None},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Adding."}]},
        *({"type": "function_call", "call_id": key, "name": "add", "arguments": '{"a": null}'} for key in "xy"),
        *({"type": "function_call_output", "call_id": key, "output": key * 2} for key in "xy"),
    ]
    parameters = {"instructions": "Be right.", "input": items, "tools": [{"type": "function"} | FUNCTION]}
    (row,) = load_rows({"prompt": "Only for the verifier.", "responses_create_params": parameters})
    function = {"name": "add", "arguments": '{"a": null}'}
    calls = [{"id": key, "type": "function", "function": function} for key in "xy"]
    assert row.tools == [TOOL]
    assert row.messages == [
        {"type": "message", "role": "system", "content": "Be right.\n\nBe brief."},
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "Adding.", "reasoning_content": "Two calls.", "tool_calls": calls},
        *({"role": "tool", "name": "add", "tool_call_id": key, "content": key * 2} for key in "xy"),
    ]


def test_video_part_is_rejected(create_loader):
    with pytest.raises(UserError, match="line 1: a message has a part of type 'input_video'"):
        create_loader({"prompt": [{"role": "user", "content": [{"type": "input_video", "video_url": "a.mp4"}]}]})


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"System Prompt": "Be brief.", "context": "A text.", "id": "a"}, ["System Prompt", "context"]),
        ({"question": "Which one?", "choices": ["red", "blue"], "system": None, "videos": []}, []),
        ({"choices": ["green"], "sampling": "hot"}, ["choices", "sampling"]),
        ({"image": "registry.example/python:3.14", "tools": ["search"]}, ["image", "tools"]),
        (
            {"responses_create_params": {"tool_choice": "required", "tools": [{"type": "web_search"}], "top_p": 1}},
            ["responses_create_params.tool_choice", "responses_create_params.tools"],
        ),
    ],
)
def test_unused_model_input_is_reported_once(load_rows, caplog, columns, expected):
    record = {"prompt": "Which one? A: red, B: blue"} | columns
    assert [*load_rows({"prompt": "First"}, record, record).unused_inputs] == expected
    assert [message.partition("rows.jsonl, ")[2] for message in caplog.messages] == [
        f"line 2: {name!r} looks like model input, but is not sent to the model" for name in expected
    ]


def test_image_column_is_ignored_once_image_field_is_set(load_rows):
    record = {"prompt": "Hi", "image": "a.png"}
    assert load_rows(record)[0].images == ["a.png"]
    assert not load_rows(record, imageField="none").first_image_location


PYTHON_COLUMNS = {
    "prompt": ["a", "b"],
    "answer": [3.14, 2.0],
    "count": [1, 2],
    "tests": [[1], [2]],
    "note": ["x", None],
}
PYTHON_ROWS = [dict(zip(PYTHON_COLUMNS, values, strict=True)) for values in zip(*PYTHON_COLUMNS.values(), strict=True)]


@pytest.mark.parametrize(
    "build_rows",
    [
        lambda: pandas.DataFrame(PYTHON_COLUMNS).astype({"answer": "float32"}),
        lambda: pandas.DataFrame(PYTHON_COLUMNS).astype({"note": "string"}).to_dict("records"),
        lambda: pyarrow.table(PYTHON_COLUMNS),
        lambda: datasets.Dataset.from_dict(PYTHON_COLUMNS),
        lambda: (
            row
            | {"answer": np.float32(row["answer"]), "count": np.int64(row["count"]), "tests": np.array(row["tests"])}
            for row in PYTHON_ROWS
        ),
    ],
    ids=["DataFrame", "records", "Arrow", "Dataset", "numpy"],
)
def test_python_rows_equal_plain_dicts(tmp_path, build_rows):
    write_rows(build_rows(), tmp_path / "rows.jsonl", "rows")
    assert (tmp_path / "rows.jsonl").read_text().splitlines() == [*map(json.dumps, PYTHON_ROWS)]


def test_python_rows_may_hold_pillow_images(tmp_path):
    write_rows([{"prompt": "Hi", "image": Image.new("RGB", (2, 1), "red")}], tmp_path / "rows.jsonl", "rows")
    (image,) = open_images([*map(read_image, open_dataset(tmp_path / "rows.jsonl")[0].images)])
    assert (image.size, image.getpixel((0, 0))) == ((2, 1), (255, 0, 0))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (PYTHON_COLUMNS, "rows should be a list of dicts"),
        (["Hi"], r"rows\[0\] should be a dict"),
        ([{"prompt": "Hi"}, {"prompt": object()}], r"rows\[1\] has a value of type object"),
    ],
)
def test_invalid_python_rows_are_a_user_error(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        notebook.train({}, tmp_path, rows=rows)


def test_anonymous_functions_get_distinct_names(tmp_path, monkeypatch):
    results = {}

    def load_job(arguments):
        spec = load_manifest(Path(arguments[1])).spec
        results["steps"] = spec.trainer.steps
        results["rewards"] = {judger.name: load_object(judger.handler.python, "test")("ab") for judger in spec.judgers}
        results["tools"] = [load_object(tool.python, "test").__name__ for tool in spec.rollout.agent.tools]

    monkeypatch.setattr(notebook, "_run_cli", load_job)
    functions = [lambda response: 1, lambda response: 2, partial(len)]
    spec = {"model": {"name": "model"}, "trainer": {"steps": np.int64(3)}}
    notebook.train(spec, tmp_path, rows=PYTHON_ROWS, rewards=functions, tools=functions[:2])
    assert results == {"steps": 3, "rewards": {"lambda": 1, "lambda_2": 2, "len": 2}, "tools": ["lambda", "lambda_2"]}


@pytest.mark.parametrize("other_label", ["7", "2.50", "n/a"])
def test_numeric_csv_label_acts_as_number_and_text_independently_of_other_rows(tmp_path, other_label):
    (tmp_path / "rows.csv").write_text(f"prompt,answer\na,41\nb,2.50\nc,007\nd,{other_label}\n")
    integer, decimal, padded, _ = (pickle.loads(pickle.dumps(row.label)) for row in open_dataset(tmp_path / "rows.csv"))
    assert (integer, decimal, padded) == (41.0, 2.5, 7) and integer != 42
    assert (integer, decimal, padded) == ("41", "2.50", "007") and decimal != "2.5"
    assert (abs(40 - integer), integer * 2, decimal + 1, integer / 2) == (1, 82, 3.5, 20.5)
    assert 5 < integer and math.isclose(decimal, 2.5)  # noqa: SIM300
    assert ("#### " + integer, f"{decimal}", json.dumps(padded)) == ("#### 41", "2.50", '"007"')


def test_demo_handler_scores_its_rows_saved_as_csv(project, grpojob):
    project.write_manifest(judgers=[{"name": "sum", "handler": {"python": "rewards.py:last_number"}}])
    shutil.copy(tiny_models.REPOSITORY_ROOT / "examples/arithmetic/rewards.py", project.directory)
    (project.directory / "completions.csv").write_text("prompt,answer,response\na,41,41\nb,41,42\nc,2.50,2.5\n")
    lines = grpojob("judge", project.directory / "completions.csv").stdout.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [1, 0, 1]


def test_messages_that_pandas_wrote_from_a_numpy_array_are_decoded(tmp_path):
    messages = [{"role": "system", "content": "}\n {"}, {"role": "user", "content": "2+2?"}]
    pandas.DataFrame({"prompt": [np.array(messages)], "answer": [4]}).to_csv(tmp_path / "rows.csv")
    assert open_dataset(tmp_path / "rows.csv")[0].messages == messages
