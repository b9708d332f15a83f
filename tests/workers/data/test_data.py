"""File formats, row validation, prompt construction and sampling order."""

import copy
import gzip
import json
from collections import Counter

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpojob.data.loader import PromptLoader
from grpojob.data.sampler import MixtureSampler
from grpojob.errors import UserError
from tests.utils import tiny_models
from tests.utils.chat_templates import TEMPLATE_FAMILIES
from tests.utils.data_files import open_dataset

ROWS = [{"prompt": 'Où, "là"?\u2028\nOui', "answer": 0}, {"prompt": "Two", "answer": 5.5}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'prompt,answer\n"Où, ""là""?\u2028\nOui",0\nTwo,5.5\n'


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.fixture
def create_loader(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(rows, model=tiny_llama, **changes):
        tiny_models.write_jsonl(tmp_path / "train.jsonl", rows)
        return PromptLoader(tiny_models.build_spec(model={"name": str(model)}, **changes), [])

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", LINES.encode()),
        ("rows.jsonl", LINES.encode("utf-8-sig")),
        ("ROWS.JSONL", LINES.replace("\n", "\r\n\r\n").encode()),
        ("rows.jsonl", LINES.removesuffix("\n").replace("prompt", "Prompt").encode()),
        ("rows.json", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
        ("rows.json", LINES.encode()),
        ("rows.ndjson", LINES.encode()),
        ("rows.jsonl", json.dumps(ROWS, indent=2).encode()),
        ("rows.jsonl.gz", gzip.compress(LINES.encode("utf-8-sig"), mtime=0)),
        ("rows.jsonl.zst", b"".join(pyarrow.compress(f"{json.dumps(row)}\n".encode(), "zstd", True) for row in ROWS)),
        ("rows.json.gz", gzip.compress(json.dumps(ROWS).encode(), mtime=0)),
        ("rows.csv.GZ", gzip.compress(TABLE.encode(), mtime=0)),
        ("rows.csv", f"Sums; week 1,\nExported by,Zoë\n\n{TABLE}".encode()),
        ("rows.csv", f'My 12" prompts\n{TABLE}'.encode()),
        ("rows.csv", f"sep=|\r\n{TABLE.replace(',a', '|a').replace(',0', '|0').replace(',5', '|5')}".encode()),
        ("rows.csv", TABLE.replace(",a", ", a").replace(",0", ", 0").replace(",5", ", 5").encode()),
        ("rows.csv", TABLE.encode("utf-8-sig")),
        ("rows.csv", TABLE.replace("\n", "\r\n").encode()),
        ("rows.csv", f"\n{TABLE},\n\n".replace("prompt,answer", " Prompt , ANSWER").encode()),
        ("rows.csv", TABLE.replace(",a", ";a").replace(",0", ";0").replace(",5", ";5").encode()),
        ("rows.tsv", TABLE.replace(",a", "\ta").replace(",0", "\t0").replace(",5", "\t5").encode()),
    ],
)
def test_file_variants_yield_identical_rows_and_fingerprint(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    rows = open_dataset(tmp_path / name)
    is_table = ".csv" in name or ".tsv" in name
    expected = [row | {"answer": str(row["answer"])} for row in ROWS] if is_table else ROWS
    assert [{"prompt": row.prompt, "answer": row.label} for row in rows] == expected
    assert rows.fingerprint == open_dataset(tiny_models.write_jsonl(tmp_path / "clean.jsonl", ROWS)).fingerprint


def test_column_values_keep_their_types(tmp_path):
    rows = [{"prompt": "?", "answer": answer, "more": {"a": None}} for answer in (5, 0, 5.0, "5", "007", 10**30)]
    dataset = open_dataset(tiny_models.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert json.dumps([row.columns for row in dataset]) == json.dumps(rows) and not dataset.missing_label_errors
    (tmp_path / "rows.csv").write_text("prompt,answer,n\n" + "12,5,1\n" * 600 + "13,007,\n")
    table = open_dataset(tmp_path / "rows.csv")
    assert [(row.prompt, row.label, row.columns["n"]) for row in (table[0], table[600])] == [
        ("12", "5", "1"),
        ("13", "007", ""),
    ]


def test_decimal_commas_are_normalized_and_blank_or_nan_labels_are_missing(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt;answer\nOne;2,5\nTwo;-3\nThree;1.234,50\nFour;a,b\n")
    assert [row.label for row in open_dataset(tmp_path / "rows.csv")] == ["2.5", "-3", "1234.50", "a,b"]
    for missing in (" ", None, float("nan")):
        rows = open_dataset(
            tiny_models.write_jsonl(tmp_path / "rows.jsonl", [*ROWS, {"prompt": "Three", "answer": missing}])
        )
        assert "line 3: 'answer' is empty" in rows.missing_label_errors[None]


def test_verl_rows_are_identical_from_parquet_and_dataset_directories(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    rows = [{"prompt": messages, "data_source": "gsm8k", "reward_model": {"ground_truth": str(n)}} for n in range(600)]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    (tmp_path / "directory").mkdir()
    for path in (write_parquet(tmp_path / "directory/train.parquet", rows), tmp_path / "directory", tmp_path / "saved"):
        last = open_dataset(path, systemPrompt="Not used.")[599]
        assert (last.messages, last.label, last.data_source, last.columns) == (messages, "599", "gsm8k", rows[599])


def test_tool_calls_give_the_same_tokens_from_parquet_as_from_jsonl(create_loader, tmp_path):
    calls = [{"type": "function", "function": {"name": name, "arguments": {name: 1}}} for name in ("up", "down")]
    rows = [
        {"prompt": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": None, "tool_calls": calls}]}
    ]
    model = TEMPLATE_FAMILIES["qwen3"].save(tmp_path / "model")
    from_table = create_loader(
        rows, model, data={"train": {"path": str(write_parquet(tmp_path / "rows.parquet", rows))}}
    )
    assert from_table.first_prompt.tokens.tolist() == create_loader(rows, model).first_prompt.tokens.tolist()
    assert '{"down": 1}' in from_table.model.decode(from_table.first_prompt.tokens.tolist())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.jsonl", b"", "has no rows"),
        ("rows.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "rows.jsonl, line 3: not valid JSON"),
        ("rows.jsonl", b'{"question": "a"}', "line 1: no column 'prompt'; set data.promptField to one of 'question'"),
        ("rows.jsonl", b'{"prompt": " "}', "'prompt' is empty"),
        ("rows.jsonl", b'{"prompt": [{"from": "human"}]}', "should be text or a list of messages"),
        ("rows.jsonl", b'{"prompt": "a", "sampling": {"temperature": 0}}', "line 1: sampling.temperature: should be"),
        ("rows.jsonl", b'"text"', "a row should be an object"),
        ("rows.jsonl", LINES.encode("utf-16"), "not UTF-8"),
        pytest.param("rows.jsonl", b"[" * 100_000, "line 1", id="nesting"),
        ("rows.json", b'{\n  "data": []\n}', "should hold a list of rows"),
        ("rows.json", b"{}", "line 1: no column 'prompt'"),
        ("rows.jsonl", b'{"prompt": "a"} {"prompt": "b"}\n', "line 1: not valid JSON: Extra data"),
        ("rows.jsonl", b'{"prompt": NaN}', "line 1: 'prompt' is empty"),
        ("rows.jsonl", b'{"prompt": Infinity}', "should be text"),
        ("rows.jsonl", b'{"prompt": true}', "should be text"),
        ("rows.jsonl", b'{"prompt": [{"role": "user", "content": NaN}]}', "should be text"),
        ("rows.jsonl", b'{"responses_create_params": {"input": []}}', "responses_create_params.input is empty"),
        ("rows.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-20], "cannot read .*rows.jsonl.gz"),
        ("rows.jsonl.zst", LINES.encode(), "cannot read .*rows.jsonl.zst"),
        ("rows.csv", b"prompt\n[{'role': 'user'} {'role': 'assistant'}]\n", "line 2: .* is not valid JSON"),
        ("rows.csv", b"question,label\nOne,1\nprompt,2\nThree,3\n", "line 2: no column 'prompt'"),
        ("rows.csv", b"prompt;answer\nOne;1.200\nTwo;2,5\n", "line 2: 1.200 could be a decimal or thousands"),
        ("rows.tsv", b'prompt\tanswer\n"Hi\t1\nTwo\t2\nCut 12"\t3\nFour\t4\n', "line 2: a quoted cell spans 3 lines"),
        ("rows.tsv", b'answer\tprompt\n1\t"Hi\n\n3\tCut 12"\n', "line 2: a quoted cell spans 3 lines"),
        ("rows.csv", b"", "has no rows"),
        ("rows.csv", b"prompt,answer\nOne, two,3\n", "line 2: it has 3 cells, and the header has 2"),
        ("rows.csv", b'prompt,answer\nOne,1\n"Two,2\nThree,3\n', "line 3: the row has unbalanced quotes"),
        ("rows.csv", b"prompt,answer,Answer\nOne,1,2\n", "two columns are named"),
        ("rows.csv", b"prompt;answer\nOne;2,5\nTwo;1,234\n", "line 3: 1,234 could be a decimal or thousands"),
        ("rows.parquet", b"text", "not a Parquet file"),
        ("rows.xlsx", b"", "should end in .jsonl"),
    ],
)
def test_invalid_file_error_names_location_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path / name)


@pytest.mark.parametrize("template", [{}, {"chat_template": None}], ids=["chat", "raw"])
def test_prompt_starts_with_exactly_one_bos_token(create_loader, tmp_path, template):
    for part in (tiny_models.build_model(), tiny_models.build_tokenizer(**template)):
        part.save_pretrained(tmp_path / "model")
    tokens = create_loader(ROWS, tmp_path / "model").first_prompt.tokens.tolist()
    assert (tokens[0], tokens.count(tiny_models.BOS_TOKEN_ID)) == (tiny_models.BOS_TOKEN_ID, 1)


def test_template_receives_system_prompt_and_variables(create_loader):
    first = create_loader(
        ROWS[1:], data={"systemPrompt": "Add."}, rollout={"chatTemplateKwargs": {"suffix": "!"}}
    ).first_prompt
    assert tiny_models.build_tokenizer().decode(first.tokens) == "<s>system: Add.\nuser: Two\nassistant!: "


def test_overlong_prompts_are_dropped_and_counted(create_loader):
    rows = [{"prompt": "x" * length} for length in (11, 12, 3)]
    loader = create_loader(rows, data={"maxPromptTokens": 30, "shuffle": False}, trainer={"promptsPerStep": 4})
    draw = loader.draw_prompts(loader.sampler.create_state())
    assert [(prompt.row.id, len(prompt.tokens)) for prompt in draw.prompts] == [(0, 30), (2, 22)] * 2
    assert draw.dropped_count == 2
    with pytest.raises(UserError, match="3 of 3 prompts are over 5 tokens"):
        create_loader(rows, data={"maxPromptTokens": 5})


def test_every_step_matches_mixture_weights_and_saved_state_resumes_the_order(create_loader, tmp_path):
    (tmp_path / "more.csv").write_text("question\n" + "".join(f"Q{n}\n" for n in range(50)))
    mix_source = {"path": "more.csv", "weight": 3, "promptField": "question", "dataSource": "more"}
    loader, second_loader = (
        create_loader(ROWS, data={"mix": [mix_source]}, trainer={"promptsPerStep": 8}) for _ in range(2)
    )
    state = loader.sampler.create_state()
    for _ in range(9):
        saved = copy.deepcopy(state)
        draw = loader.draw_prompts(state)
        assert Counter(prompt.row.data_source for prompt in draw.prompts) == {"more": 6, None: 2}
        assert [prompt.row for prompt in second_loader.draw_prompts(saved).prompts] == [
            prompt.row for prompt in draw.prompts
        ]
        assert all((prompt.row.id >= 2) == bool(prompt.row.data_source) for prompt in draw.prompts)
    assert state.prompt_counts == [18, 54]


@given(st.integers(1, 40), st.integers(0, 9), st.booleans())
def test_each_epoch_visits_each_row_once(row_count, seed, shuffle):
    sampler = MixtureSampler([row_count], [1], seed, shuffle)
    state = sampler.create_state()
    epochs = [[sampler.draw_row_index(state, 0) for _ in range(row_count)] for _ in range(3)]
    assert all((sorted(epoch) if shuffle else epoch) == list(range(row_count)) for epoch in epochs)
    assert not shuffle or row_count < 10 or epochs[0] != epochs[1]


def test_sampler_state_is_stored_under_the_checkpoint_keys():
    stored = {"used": [2, 1], "visited": [4, 1], "skipped": [[1], []]}
    state = MixtureSampler([5, 5], [2, 1], 0, True).restore_state(copy.deepcopy(stored))
    assert (state.prompt_counts, state.row_counts, state.skipped_indices) == ([2, 1], [4, 1], [[1], []])
    assert state.to_dict() == stored
    state.mark_read(0, 1)
    assert state.to_dict() == {"used": [2, 1], "visited": [4, 1]}
