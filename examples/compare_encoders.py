"""Find the queries that get worse results if one text encoder replaces another.

    python examples/compare_encoders.py examples/data/documents.csv examples/data/queries.csv

Each CSV file needs a ``text`` column. With a ``label`` column in both, the change in precision is
measured, and otherwise it is estimated. Prints the worst queries, and writes comparison.png and
queries_worst_first.csv. Needs the text and plots extras. The sample files are synthetic.
"""

import argparse
import csv
import io
import re
import sys
import textwrap
import unicodedata
from pathlib import Path

lazy import numpy as np

lazy import rashomon_rep as rr
lazy from rashomon_rep.encoders import MultiViewEncoder
lazy from rashomon_rep.plot import EncoderComparisonDisplay

DELIMITERS = ",;\t|"
STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
FORMATTED_NUMBER = re.compile(r"-?\d+(\.0+|(\.\d+)?e[+-]\d+)")
MISSING_LABEL = re.compile(r"nan|#n/a|#\S+[!?]")
PRINTED_QUERIES = 10
MAX_FIELD_CHARACTERS = 10**8

type Table = dict[str, list[str]]


def normalize_cell(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell.translate(STRAIGHT_QUOTES)).split())


def normalize_label(cell: str) -> str:
    """Return one spelling for "Billing." and "billing", or "7.0" and "7". "" means missing."""
    label = unicodedata.normalize("NFKC", cell).casefold().rstrip(".")
    if FORMATTED_NUMBER.fullmatch(label):
        return f"{float(label):.15g}"
    return "" if MISSING_LABEL.fullmatch(label) else label


def find_header(lines: list[str], column: str) -> tuple[int, str, list[str]]:
    """Return the index, delimiter and names of the first line that has ``column``."""
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if column in (names := [normalize_cell(cell).casefold() for cell in cells]):
                return index, delimiter, names
    raise ValueError(f"no header has the column {column!r}. Add one, or set --text-column.")


def read_table(path: Path, text_column: str, label_column: str, encoding: str) -> Table:
    """Return the ``text`` of each row, and its ``label`` if the file has that column."""
    lines = io.StringIO(path.read_text(encoding=encoding)).readlines()
    columns = {"text": text_column.casefold(), "label": label_column.casefold()}
    header_index, delimiter, names = find_header(lines, columns["text"])
    if repeated := [name for name in columns.values() if names.count(name) > 1]:
        raise ValueError(f"the header repeats the columns {repeated}. Rename or delete one.")
    table: Table = {key: [] for key, name in columns.items() if name in names}
    body = lines[header_index + 1 :]
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in reader:
        cells = [normalize_cell(cell) for cell in row]
        # Concatenated exports repeat the header, and a pasted table may end with a code fence.
        if "".join(cells) in ("", "```") or [cell.casefold() for cell in cells] == names:
            continue
        line_number = header_index + 1 + reader.line_num
        if any(cells[len(names) :]):
            raise ValueError(
                f"line {line_number} has {len(cells)} fields, but the header has {len(names)}. "
                f"Put double quotes around a text that contains {delimiter!r}."
            )
        record = dict(zip(names, cells, strict=False))
        for key, values in table.items():
            value = record.get(columns[key], "")
            if not (value := normalize_label(value) if key == "label" else value):
                raise ValueError(
                    f"line {line_number} has no {columns[key]!r}. Fill it in, or delete the line."
                )
            values.append(value)
    if not table["text"]:
        raise ValueError("there are no rows below the header.")
    return table


def load_tables(arguments: argparse.Namespace) -> list[Table]:
    tables = []
    csv.field_size_limit(MAX_FIELD_CHARACTERS)
    for path in (arguments.documents, arguments.queries):
        try:
            tables.append(
                read_table(path, arguments.text_column, arguments.label_column, arguments.encoding)
            )
        except UnicodeError as error:
            raise SystemExit(
                f"{path}: {error}. Save it as UTF-8, or set --encoding, such as cp1252 or utf-16."
            ) from error
        except (OSError, LookupError, ValueError, csv.Error) as error:
            raise SystemExit(f"{path}: {error}") from error
    if len(tables[0]["text"]) < arguments.n_neighbors:
        raise SystemExit(
            f"--n-neighbors={arguments.n_neighbors} exceeds the {len(tables[0]['text'])} documents."
        )
    return tables


def compare_tables(
    documents: Table, queries: Table, arguments: argparse.Namespace
) -> rr.EncoderComparison:
    models = [arguments.baseline, arguments.candidate]
    encoder = MultiViewEncoder(models, cache_dir=arguments.cache_dir)
    pool = encoder.set_params(prompt=dict(arguments.document_prompt)).transform(documents["text"])
    searches = encoder.set_params(prompt=dict(arguments.query_prompt)).transform(queries["text"])
    has_labels = "label" in documents and "label" in queries
    return rr.compare_encoders(
        pool,
        searches,
        baseline=arguments.baseline,
        candidate=arguments.candidate,
        n_neighbors=arguments.n_neighbors,
        reference_labels=documents["label"] if has_labels else None,
        query_labels=queries["label"] if has_labels else None,
        groups=queries.get("label"),
    )


def escape_formula(text: str) -> str:
    """Prefix an apostrophe where a spreadsheet would evaluate the cell."""
    return f"'{text}" if text.startswith(tuple("=+-@")) else text


def write_report(
    comparison: rr.EncoderComparison, documents: list[str], queries: list[str], directory: Path
) -> None:
    columns = comparison.queries
    order = np.lexsort((columns["estimated_delta"], columns[comparison.delta_column]))
    directory.mkdir(parents=True, exist_ok=True)
    # The byte order mark tells spreadsheets that the file is UTF-8.
    with open(directory / "queries_worst_first.csv", "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*columns, "query", "group", "baseline_result", "candidate_result"])
        for row in order:
            results = [documents[indices[row, 0]] for _, indices in comparison.neighbors.items()]
            texts = [queries[row], str(comparison.query_groups[row]), *results]
            numbers = [f"{column[row]:.3f}" for column in columns.values()]
            writer.writerow([*numbers, *map(escape_formula, texts)])
    display = EncoderComparisonDisplay(comparison, query_texts=queries).plot()
    display.figure_.savefig(directory / "comparison.png", dpi=150)

    print(f"{comparison.baseline} to {comparison.candidate}: {comparison.format_summary()}\n")
    print(*(f"{name:>15}" for name in columns), " query")
    for row in order[:PRINTED_QUERIES]:
        text = "".join(filter(str.isprintable, textwrap.shorten(queries[row], 70)))
        print(*(f"{column[row]:15.2f}" for column in columns.values()), f" {text}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("documents", type=Path)
    parser.add_argument("queries", type=Path)
    parser.add_argument("--baseline", default="minilm")
    parser.add_argument("--candidate", default="e5-small")
    for name in ("--document-prompt", "--query-prompt"):
        parser.add_argument(name, nargs=2, metavar=("MODEL", "PREFIX"), action="append", default=[])
    parser.add_argument("--n-neighbors", type=int, default=10)
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--cache-dir", type=Path)
    parser.add_argument("--output-directory", type=Path, default=Path())
    return parser.parse_args()


def main() -> None:
    sys.stdout.reconfigure(errors="replace")
    arguments = parse_arguments()
    documents, queries = load_tables(arguments)
    comparison = compare_tables(documents, queries, arguments)
    write_report(comparison, documents["text"], queries["text"], arguments.output_directory)


if __name__ == "__main__":
    main()
