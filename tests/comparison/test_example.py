"""The example that compares encoders on CSV files."""

import csv
import importlib.util
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.encoders.conftest import bert_directory  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples"
_spec = importlib.util.spec_from_file_location("example", EXAMPLES / "compare_encoders.py")
example = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)


def read_content(directory, content):
    (path := directory / "table.csv").write_bytes(content.encode())
    return example.read_table(path, "text", "label", "utf-8-sig")


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Café, it\'s $5",food\nNA,other\n',
        "\ufeffsep=;\r\nMy queries;;\r\n\r\n Label ;id;TEXT\r\nFood.;1;Cafe\u0301, it\u2019s $5 "
        "\r\n;;\r\nother;2;NA",
        'text\tlabel\t\n"Café,\nit\'s $5"\tfood\t\ntext\tlabel\t\nNA\tother\t\n',
    ],
)
def test_files_as_spreadsheets_save_them_give_the_same_table(content, tmp_path):
    expected = {"text": ["Café, it's $5", "NA"], "label": ["food", "other"]}
    assert read_content(tmp_path, content) == expected


def test_numeric_labels_have_one_spelling(tmp_path):
    table = read_content(tmp_path, "text,label\na,10\nb,10.0\nc,1.0E+01\nd,1.10\n")
    assert table["label"] == ["10", "10", "10", "1.10"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nOne,#N/A\n", "line 2 has no 'label'"),
        ("text\nOne\nTwo, unquoted\n", "line 3 has 2 fields"),
        ("Title\ntext,label\nOne\n", "line 3 has no 'label'"),
        ("question\nOne\n", "--text-column"),
        ("text,Text\nOne,Two\n", "repeats"),
    ],
)
def test_ambiguous_files_raise(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path, content)


def test_example_writes_a_figure_and_a_sorted_table(bert_directory, tmp_path, monkeypatch, capsys):  # noqa: F811
    plt.switch_backend("Agg")
    queries = tmp_path / "queries.csv"
    queries.write_bytes((EXAMPLES / "data/queries.csv").read_bytes() + b"=1+1,billing\n")
    baseline, candidate = f"hf:{bert_directory}", f"sentence-transformers:{bert_directory}"
    arguments = [EXAMPLES / "data/documents.csv", queries, "--output-directory", tmp_path]
    arguments += ["--baseline", baseline, "--candidate", candidate]
    arguments += ["--query-prompt", candidate, "the cat "]
    monkeypatch.setattr(sys, "argv", ["compare_encoders.py", *map(str, arguments)])
    example.main()
    plt.close("all")
    with open(tmp_path / "queries_worst_first.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    deltas = [float(row["precision_delta"]) for row in rows]
    assert deltas == sorted(deltas)
    assert any(deltas)
    assert "'=1+1" in [row["query"] for row in rows]
    assert "17 queries" in capsys.readouterr().out
    assert plt.imread(tmp_path / "comparison.png").std() > 0
