"""Tables of scores, as Relive writes them and as spreadsheets save them again."""

import re
from pathlib import Path

import pytest
from helpers import ROOT

from relive.training.errors import RunError
from relive.training.studies import scores, tables

from .study_parts import row

TABLE = Path("table.csv")
HEADER = "protocol,env,steps,seed,status,kind,score,seconds,curve\n"
CLEAN = (
    f"{HEADER}der,ALE/Freeway-v5,100000,0,finished,last,-14.125,1234.5,[1.5 2]\n"
    "der,ALE/Freeway-v5,100000,1,failed: No RAM,last,,,[]\n"
)
ROWS = [
    row(score=-14.125, seconds=1234.5, curve=(1.5, 2.0)),
    row(seed=1, status="failed: No RAM", score=None, seconds=None, curve=()),
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def each_line(change):
    return "".join(",".join(change(line.split(","))) + "\n" for line in CLEAN.splitlines())


def read(text):
    TABLE.write_bytes(text.encode())
    return scores.read_table(TABLE)


SAVED_AGAIN = {
    "clean": CLEAN,
    "added columns": each_line(lambda cells: ["x", *cells, "x", ""]),
    "reordered columns": each_line(reversed),
    "empty rows": CLEAN.replace("\n", "\n,,,,,,,,\n\n  \n"),
    "spaces": each_line(lambda cells: [f" {cell}\N{NO-BREAK SPACE} " for cell in cells]),
    "quotes": each_line(lambda cells: [f'"{cell}"' for cell in cells]),
    "capital header": CLEAN.replace(HEADER, HEADER.upper()),
    "capital status": CLEAN.replace("finished,last", "Finished,Last").replace("failed", "FAILED"),
    "period after the status": CLEAN.replace("finished", "finished."),
    "no-break space in a text": CLEAN.replace("No RAM", "No\N{NO-BREAK SPACE}RAM"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+),", r'"\1,\2",', CLEAN),
    "title": f'Scores; 12" screen,,\n\n{CLEAN}',
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "whole numbers as floats": CLEAN.replace("100000,0", "100000.0,0.0").replace(
        "100000,", "1E+05,"
    ),
    "thousands": CLEAN.replace("100000", '"100,000"').replace("1234.5", '"1,234.5"'),
    "European thousands": EUROPEAN.replace("100000", "100.000").replace("1234", "1.234"),
    "typeset minus": CLEAN.replace("-14", "\N{MINUS SIGN}14"),
    "repeated header": CLEAN + HEADER,
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_a_table_saved_by_a_spreadsheet_has_the_same_rows(form):
    assert read(SAVED_AGAIN[form]) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EUROPEAN.replace("1234,5", "60"), "line 2: the score '-14,125' .* -14125 or -14.1250"),
        (EUROPEAN.replace("-14,125", "1.234"), "line 2: the score '1.234' can be read in two"),
        (f"{HEADER}a,b,100.000,0,failed,last,,,[]", "line 2: the steps '100.000' can be read in"),
        ("Title\n\n" + CLEAN.replace(",1,", ",1.5,"), "line 5: the seed '1.5' is not a whole"),
        (CLEAN.replace("1234.5", "#REF!"), "line 2: the seconds '#REF!' is not a number"),
        (CLEAN.replace("1234.5", "1234,5"), "line 2: it has more cells than the header"),
        (CLEAN.replace("finished", ""), "line 2: its status is empty"),
        (CLEAN.replace("2]", ""), "line 2: its curve has no closing bracket"),
        (CLEAN + "\nder,ALE/Pong-v5,100000,2,finished,last,1", "line 5: it has no seconds, curve"),
        (CLEAN.replace("failed", '"failed'), "line 3: .* Check the quotes"),
        (CLEAN.replace("curve", "curve,Score"), "line 1: two columns are called score"),
        ("Title\n" + CLEAN.replace("seed", "run"), "line 2: the header lacks seed"),
        ("", "it has no header"),
    ],
)
def test_what_is_in_doubt_is_refused_with_its_line(text, message):
    with pytest.raises(RunError, match=f"table.csv: {message}"):
        read(text)


def test_another_encoding_is_refused_by_name():
    TABLE.write_bytes(CLEAN.encode("utf-16"))
    with pytest.raises(RunError, match="Save it as CSV in UTF-8"):
        scores.read_table(TABLE)


def test_our_own_table_needs_no_proof_of_its_decimal_point():
    scores.write_table([row(score=1.234, seconds=None)], TABLE)
    assert scores.read_table(TABLE)[0].score == 1.234


def test_the_published_table_is_written_back_as_it_is():
    published = ROOT / "docs/results.csv"
    scores.write_table(scores.read_table(published), TABLE)
    assert TABLE.read_text() == published.read_text()


def test_adding_rows_keeps_the_users_title_columns_and_repeats():
    TABLE.write_text(
        "My runs\n"
        "Note;protocol;env;steps;seed;status;kind;score;seconds;curve;Note\n"
        "first, slow;der;ALE/Freeway-v5;100000;0;finished;last;1,5;;[1];-3\n"
        "once;der;ALE/Freeway-v5;100000;1;finished;last;2,5;;[1];\n"
        "again;der;ALE/Freeway-v5;100000;1;finished;last;3,5;;[1];\n"
    )
    scores.add_to_table([row(), row(seed=2)], TABLE)
    assert TABLE.read_text().splitlines() == [
        "My runs",
        f"{HEADER.strip()},Note,Note",
        'der,ALE/Freeway-v5,100000,0,finished,last,14.8,1.0,[1 2],"first, slow",-3',
        "der,ALE/Freeway-v5,100000,1,finished,last,2.5,,[1],once,",
        "der,ALE/Freeway-v5,100000,1,finished,last,3.5,,[1],again,",
        "der,ALE/Freeway-v5,100000,2,finished,last,14.8,1.0,[1 2],,",
    ]


def test_a_label_is_a_column_only_when_needed_and_keeps_its_run_apart():
    scores.add_to_table([row()], TABLE)
    assert TABLE.read_text().startswith(HEADER)
    labelled = row(score=1.0, label='=mine, "new"')
    scores.add_to_table([labelled], TABLE)
    assert scores.read_table(TABLE) == [row(), labelled]


def test_a_failed_repeat_does_not_replace_a_finished_run():
    scores.add_to_table([row(), row(status="failed", score=None)], TABLE)
    assert scores.read_table(TABLE) == [row()]


def test_a_whole_run_outranks_a_longer_ones_score_at_its_length():
    whole, passed, again = row(), row(score=1.0, curve=()), row(score=2.0)
    assert tables.distinct([passed, whole]) == [whole]
    for new, kept in (passed, passed), (whole, whole), (passed, whole), (again, again):
        scores.add_to_table([new], Path("table.csv"))
        assert scores.read_table(Path("table.csv")) == [kept]
