"""Reads a calibration file, and cuts it into the sequences of tokens that a model takes."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

SEQUENCE_TOKENS = 512
_CHARACTERS_PER_TOKEN = 16  # This is more than text has, and keeps us from reading a huge file.
_LONGEST_LINE = 1 << 24  # A line of JSON may have this many characters.
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*([\[{]\s*$|\[?\s*\{\s*")')
_OTHER_FORMATS = {
    "CSV": (".csv",),
    "TSV": (".tsv",),
    "Parquet": (".parquet",),
    "Arrow": (".arrow", ".feather"),
    "a spreadsheet": (".xlsx", ".xls", ".ods"),
    "XML": (".xml",),
    "HTML": (".html", ".htm"),
    "YAML": (".yaml", ".yml"),
    "a notebook": (".ipynb",),
    "a formatted document": (".pdf", ".docx", ".rtf"),
    "a database": (".db", ".sqlite"),
    "a file of tensors": (".pt", ".npy", ".npz", ".safetensors"),
    "compressed": (".gz", ".zst", ".bz2", ".xz", ".zip"),
}
_FORMATS = 'UTF-8 text, or JSON Lines with a "text" or chat "messages" on each line'
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Sample:
    """A sample is a text or a chat. `where` names its file and line, for messages."""

    where: str
    content: str | list[dict[str, Any]]
    tools: Any = None

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(message["content"] for message in self.content)


def read_samples(file: Path, tokens: int) -> list[Sample]:
    """Reads the start of a file, as far as that many tokens can reach."""
    suffix, characters = file.suffix.lower(), tokens * _CHARACTERS_PER_TOKEN
    for name, suffixes in _OTHER_FORMATS.items():
        if suffix in suffixes:
            raise ValueError(
                f"{file}: is {name}, but calibration reads {_FORMATS}. Convert it, or name it "
                ".txt if the model will see such text as it stands"
            )
    try:
        with file.expanduser().open(encoding="utf-8-sig") as stream:
            lines = iter(functools.partial(stream.readline, _LONGEST_LINE), "")
            numbered = itertools.dropwhile(lambda each: each[1].isspace(), enumerate(lines, 1))
            number, first = next(numbered, (1, ""))
            if suffix in _JSON_SUFFIXES or _JSON_START.match(first):
                samples = _records(file, itertools.chain([(number, first)], numbered), characters)
            else:
                text = first[:characters] + stream.read(max(0, characters - len(first)))
                samples = [Sample(str(file), text)]
    except UnicodeDecodeError as error:
        raise ValueError(f"{file}: must be UTF-8 text: {error}") from None
    if not any(sample.text.strip() for sample in samples):
        raise ValueError(f"{file}: holds no text")
    if "\0" in samples[0].text[:2]:
        raise ValueError(f"{file}: must be UTF-8 text, but starts with a zero byte as UTF-16 does")
    return samples


def _records(file: Path, lines: Iterable[tuple[int, str]], characters: int) -> list[Sample]:
    samples = []
    for number, line in lines:
        if line.strip():
            where = f"{file}, line {number}"
            try:
                sample = _parsed(where, line)
                sample.text.encode()  # JSON can spell half of a surrogate pair, which is no text.
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{where}: {error}. Calibration reads {_FORMATS}") from None
            if sample.text.strip():
                samples.append(sample)
                characters -= len(sample.text)
            if characters <= 0:
                break
    return samples


def _parsed(where: str, line: str) -> Sample:
    if len(line) >= _LONGEST_LINE:
        raise ValueError(f"is longer than the limit of {_LONGEST_LINE:,} characters")
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not one whole JSON value ({error.msg})") from None
    if isinstance(record, str):
        return Sample(where, record)
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise ValueError(f"holds only {record!r}")
    for key in ("messages", "conversations", "conversation"):
        if isinstance(record.get(key), list):
            return Sample(where, [_message(each) for each in record[key]], record.get("tools"))
    if "text" not in record:
        raise ValueError(f"holds no text or chat; its keys are {list(record)[:8]}")
    if not isinstance(record["text"], str | None):
        raise ValueError('has a "text" that is not a string')
    return Sample(where, record["text"] or "")  # An exported table has null for an empty cell.


def _message(given: Any) -> dict[str, Any]:
    """Returns a message in the form that chat templates take, with its content as one string."""
    if isinstance(given, dict) and isinstance(role := given.get("from"), str) and "value" in given:
        given = {"role": _SHAREGPT_ROLES.get(role, role), "content": given["value"]}
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ValueError('holds a JSON array of something other than messages with a "role"')
    if "content" not in given and "tool_calls" not in given:
        raise ValueError('holds a message without "content"')
    content = given.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("holds a message with something other than text, such as an image")
    # Exported data sets give every message every key, and a template may test for the key alone.
    present = {key: value for key, value in given.items() if value is not None}
    return present | {"content": "".join(map(str, texts))}


def as_sequences(
    samples: Iterable[Sample], tokenizer: Any, config: Any, tokens: int
) -> list[torch.Tensor]:
    """Returns batches of one sequence each, with at most `tokens` in all. Samples stay apart."""
    config = config.get_text_config()
    length = min(SEQUENCE_TOKENS, tokenizer.model_max_length)
    if (positions := getattr(config, "max_position_embeddings", None) or 0) > 2:
        length = min(length, positions - 2)  # RoBERTa and its kin number their tokens from 2.
    vocabulary, sequences = getattr(config, "vocab_size", None), []
    for sample in samples:
        ids = _token_ids(sample, tokenizer)
        if vocabulary and max(ids) >= vocabulary:
            raise ValueError(
                f"{sample.where}: the tokenizer gives id {max(ids)}, but the model has only "
                f"{vocabulary} tokens"
            )
        for piece in _pieces(ids, tokenizer.bos_token_id, length):
            sequences.append(torch.tensor([piece[:tokens]]))
            if (tokens := tokens - len(piece)) <= 0:
                return sequences
    return sequences


def _token_ids(sample: Sample, tokenizer: Any) -> list[int]:
    if isinstance(text := sample.content, list):
        if not tokenizer.chat_template:
            raise ValueError(
                f"{sample.where}: is a chat, but the model's tokenizer has no chat template. Give "
                'each line a "text", formatted as the model will see it'
            )
        try:
            text = tokenizer.apply_chat_template(text, tools=sample.tools or None, tokenize=False)
        except Exception as error:  # A template is a program, which can raise anything.
            raise ValueError(f"{sample.where}: the chat template refuses it: {error}") from None
    # A chat template writes the special tokens itself.
    is_plain = isinstance(sample.content, str)
    ids: list[int] = tokenizer(text, add_special_tokens=is_plain, verbose=False).input_ids
    if not ids:
        raise ValueError(f"{sample.where}: calibration needs its tokenizer, which gave no tokens")
    return ids


def _pieces(ids: list[int], first_token: int | None, length: int) -> Iterator[list[int]]:
    """Each piece repeats the tokenizer's first token, which models treat unlike any other."""
    start = ids[:1] if ids[0] == first_token and length > 1 else []
    rest, step = ids[len(start) :], length - len(start)
    return (start + rest[at : at + step] for at in range(0, len(rest), step))
