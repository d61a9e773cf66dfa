"""The quantize command's calibration files become the tokens that the model would really see."""

import json

import pytest

from nvfp4_cutlass.models import samples
from nvfp4_cutlass.models.samples import as_sequences, read_samples

transformers = pytest.importorskip("transformers")
from tests.support.exports import byte_tokenizer  # noqa: E402

WORDS = '你好，世界。\n"Привет"\\\u2028'  # noqa: RUF001
TEMPLATE = (
    "{{ bos_token }}{% if tools %}({{ tools[0].name }}){% endif %}{% for m in messages %}"
    "{% if m.role == 'judge' %}{{ raise_exception('no such role') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% if 'tool_calls' in m %}{{ m.tool_calls[0] }}{% endif %}"
    "{% endfor %}"
)
CHAT = [{"role": "user", "content": WORDS}, {"role": "assistant", "content": "Hi"}]
RENDERED = f"<s>[user]{WORDS}[assistant]Hi"


@pytest.fixture
def tokenizer():
    return byte_tokenizer(chat_template=TEMPLATE)


@pytest.fixture
def seen(tmp_path, tokenizer):
    """It writes a file, and returns the text of each sequence that calibration would run."""

    def run(content, name="data.jsonl", tokens=1000, **settings):
        (file := tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        config = transformers.LlamaConfig(**settings)
        sequences = as_sequences(read_samples(file, tokens), tokenizer, config, tokens)
        return [tokenizer.decode(ids[0]) for ids in sequences]

    return run


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"id": 1, "text": WORDS}, f"<s>{WORDS}"),
        (WORDS, f"<s>{WORDS}"),
        ({"messages": CHAT, "text": "as another model formats it"}, RENDERED),
        ({"messages": [m | {"tool_calls": None} for m in CHAT], "tools": []}, RENDERED),
        (CHAT, RENDERED),
        ({"conversations": [{"from": "human", "value": WORDS}, CHAT[1]]}, RENDERED),
        ([CHAT[0], {"role": "assistant", "content": [{"type": "text", "text": "Hi"}]}], RENDERED),
        (
            {
                "tools": [{"name": "add"}],
                "messages": [CHAT[1], {"role": "assistant", "tool_calls": ["add"]}],
            },
            "<s>(add)[assistant]Hi[assistant]add",
        ),
    ],
)
def test_each_line_is_a_sequence(seen, record, expected):
    lines = [json.dumps(record, ensure_ascii=escapes) for escapes in (True, False)]
    assert seen("\n".join(lines)) == [expected] * 2


@pytest.mark.parametrize("name", ["data.JSONL", "data.json", "data.txt", "data"])
def test_json_lines_as_windows_saves_them_under_any_name(seen, name):
    lines = [
        "",
        json.dumps({"text": WORDS}),
        " ",
        '{"text": ""}',
        '{"text": null}',
        json.dumps(CHAT),
        "",
    ]
    assert seen("\ufeff" + "\r\n".join(lines), name) == [f"<s>{WORDS}", RENDERED]


@pytest.mark.parametrize("text", ["[1] A note\n", '"Quoted"\n"speech"', "{a, b}\n\n{c}", "a,b\n"])
def test_other_text_stays_as_it_is(seen, text):
    assert seen(text.replace("\n", "\r\n"), "data.txt") == [f"<s>{text}"]


def test_sequences_fit_the_model_and_the_budget(seen, tokenizer):
    expected = ["<s>abc", "<s>def", "<s>g"]
    assert seen("abcdefghi", "data.txt", 10, max_position_embeddings=6) == expected
    tokenizer.model_max_length = 4
    assert seen("abcdefghi", "data.txt", 10) == expected


def test_only_the_start_of_a_file_is_read(seen):
    assert seen('{"text": "abcdefgh"}\n' * 20 + "damaged", tokens=4) == ["<s>abc"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a\n", "is CSV, but"),
        ("a.PARQUET", "PAR1", "is Parquet, but"),
        ("a.jsonl.gz", b"\x1f\x8b", "is compressed, but"),
        ("a.txt", "é".encode("latin-1"), "must be UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), "must be UTF-8"),
        ("a.txt", " \n", "holds no text"),
        ("a.jsonl", '{"text": " "}', "holds no text"),
        ("a.txt", json.dumps([{"text": "a"}], indent=1), "line 1: is not one whole JSON value"),
        ("a.json", json.dumps([{"text": "a"}]), "line 1: holds a JSON array"),
        ("a.jsonl", '"a"\n\n{"text": "b', "line 3: is not one whole JSON value"),
        ("a.jsonl", '{"question": "a"}', r"line 1: .* its keys are \['question'\]"),
        ("a.jsonl", '{"text": [1, 2]}', "not a string"),
        ("a.jsonl", "7", "holds only 7"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.jsonl", '[{"role": "user", "text": "a"}]', 'without "content"'),
        ("a.jsonl", '[{"role": "user", "content": [{"type": "image"}]}]', "such as an image"),
        ("a.jsonl", '[{"role": "judge", "content": "a"}]', "line 1: .*refuses it: no such role"),
        ("a.jsonl", json.dumps("a" * 100), "line 1: is longer than the limit"),
    ],
)
def test_what_cannot_be_read_is_named(seen, monkeypatch, name, content, message):
    monkeypatch.setattr(samples, "_LONGEST_LINE", 100)
    with pytest.raises(ValueError, match=message):
        seen(content, name)


def test_a_tokenizer_that_does_not_fit(seen, tokenizer):
    with pytest.raises(ValueError, match="the model has only 32 tokens"):
        seen('"z"', vocab_size=32)
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match=r"line 1: .* no chat template"):
        seen(json.dumps(CHAT))
