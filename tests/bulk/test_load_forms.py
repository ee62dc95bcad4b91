"""Files as people and spreadsheets save them."""

from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from rlj_om import Field
from tests.support.terminal import stored

CLEAN = "id,full_name,total\n1,Маша,12.50\n2,NA,\n"
ROWS = [(1, "Маша", Decimal("12.50")), (2, "NA", None)]
LINES = '{"id": 1, "full_name": "Маша", "total": 12.50}\n{"id": 2, "full_name": "NA", "total": null}\n'


@pytest.fixture
def Sale(plain_db):
    class Sale(plain_db.base(), index=True):
        id: int = Field(primary_key=True)
        full_name: str
        total: Decimal | None

    return Sale


@pytest.fixture
def rlj(terminal, Sale):
    return terminal(Sale)


FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "Excel's Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows lines": CLEAN.replace("\n", "\r\n"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "named separator": "sep=;\n" + CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "all quoted": '"id","full_name","total"\n"1","Маша","12.50"\n"2","NA",""\n',
    "headers for people": CLEAN.replace("id,full_name,total", " ID ,Full Name, TOTAL "),
    "other order": "total,id,full_name\n12.50,1,Маша\n,2,NA\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "title": 'Total,,\n"Sales, by id",,\n\n' + CLEAN,
    "JSON Lines": LINES,
    "JSON Lines from Windows": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "JSON with text for numbers": '{"ID": "1", "Full Name": "Маша", "total": "12.50"}\n{"id": 2, "full_name": "NA"}',
}


@pytest.mark.parametrize("form", FORMS)
def test_loads_like_the_clean_file(rlj, Sale, form):
    assert rlj.load(Sale, FORMS[form]) == "Loaded 2 rows into Sale.\n"
    assert repr(stored(Sale)) == repr(ROWS)


SETTLED = {
    "encoding": (CLEAN.encode("cp1251"), "line 2: The text is not utf-8", ["--encoding", "cp1251"]),
    "unmarked UTF-16": (CLEAN.encode("utf-16-le"), "NUL", ["--encoding", "utf-16-le"]),
    "null": (CLEAN.replace("NA,", "NA,n/a"), "line 3, column total: 'n/a' is not a number", ["--null", "n/a"]),
    "no header": (CLEAN.partition("\n")[2], "no header", ["--columns", "id,full_name,total"]),
    "unknown": (CLEAN.replace("\n", ",x\n"), "line 1, column x: Sale has no such field", ["--skip-unknown"]),
    "unknown key": (LINES.replace("}", ', "x": 1}'), "line 1, column x", ["--skip-unknown"]),
    "unnamed": (",id,full_name,total\n0,1,Маша,12.50\n1,2,NA,\n", "line 2, column 1", ["--skip-unknown"]),
}


@pytest.mark.parametrize("case", SETTLED)
def test_a_message_names_the_option_that_settles_it(rlj, Sale, case):
    content, cause, options = SETTLED[case]
    message = rlj.refuses(Sale, content)
    assert cause in message and options[0] in message
    rlj.load(Sale, content, *options)
    assert stored(Sale) == ROWS


BROKEN = {
    CLEAN + "3,Smith, John,1\n": "line 4: It has 4 cells",
    CLEAN + "3,Cut": "line 4: It has 2 cells",
    CLEAN + '3,"Open,1\n4,x,1\n': "line 4: A quoted cell",
    CLEAN + '3,"Two\nlines",1\nx,y,1\n': "line 6, column id: 'x' is not a number",
    CLEAN + ",Nobody,1\n": "line 4, column id: It is empty",
    CLEAN + "3.5,x,1\n": "not a whole number",
    CLEAN + "1.23457E+11,x,1\n": "may have rounded it",
    CLEAN + "3,x,12%\n": "not a number",
    CLEAN + "3,x,NaN\n": "not a number",
    CLEAN + CLEAN: "line 4: It repeats the header",
    "3,x,1\n" + CLEAN: "line 1: It looks like a row",
    "id,total\n1,2\n": "column full_name: It is missing",
    "id,full_name,Full name\n1,a,b\n": "two columns for full_name",
    LINES + '{"id": 3,': "line 3: It is not one JSON object",
    LINES + '{"id": 3, "full_name": ["x"]}': "line 3, column full_name: Input should be a valid string",
    LINES + '{"id": 3, "full_name": "\\ud800"}': "line 3",
    '[\n{"id": 1}\n]': "jq -c '.[]'",
    "// exported\n" + LINES: "line 1: It is not one JSON object",
    LINES.replace("null", "NaN"): "line 2: JSON has no NaN",
    b"PK\x03\x04....": "workbook",
}


@pytest.mark.parametrize("content", BROKEN, ids=BROKEN.values())
def test_a_broken_file_is_refused_with_line_and_cause(rlj, Sale, content):
    assert BROKEN[content] in rlj.refuses(Sale, content)


def test_standard_input_and_empty_files(rlj, Sale):
    assert rlj.load(Sale, "") == rlj.load(Sale, "id,full_name\n") == "Loaded 0 rows into Sale.\n"
    rlj("load", "SALE", "-", input=CLEAN.encode())
    assert stored(Sale) == ROWS


def test_json_numbers_are_exact(rlj, Sale):
    rlj.load(Sale, '{"id": 12345678901234567890123, "full_name": 7, "total": 0.12345678901234567890123}')
    assert stored(Sale) == [(12345678901234567890123, "7", Decimal("0.12345678901234567890123"))]


VALUES = [
    (Decimal, ["1,234.50", "$1,234", "(12.50)", "−3", "-$4", "+.5", "1e3"], [1234.5, 1234, -12.5, -3, -4, 0.5, 1000]),
    (Decimal, ["1.234", "1 234,5", "12,50- €", "1.234.567"], [1234, 1234.5, -12.5, 1234567]),
    (Decimal, [" $1,234.50 ", " $(4,533.75)", " $-   ", " $ - ", "US$3.00", "($2)"], [1234.5, -4533.75, 0, 0, 3, -2]),
    (Decimal, [" 1,234.50 ", " (0.25)", " -   ", "- 3.00 ", " -     "], [1234.5, -0.25, 0, -3, 0]),
    (Decimal, [" £1,234.50 ", "-£1,234.50 ", " £-   "], [1234.5, -1234.5, 0]),
    (Decimal, [" 1.234,50 € ", "-1.234,50 € ", " -   € ", "1.234,- €", "EUR 2"], [1234.5, -1234.5, 0, 1234, 2]),
    (Decimal, [" € 1.234,50- ", " € -1,50 ", " € -   ", "-€ 12,--"], [-1234.5, -1.5, 0, -12]),
    (Decimal, [" (1\u00a0234,50)\u00a0$ ", " -  \u00a0$ ", "2,50 $ US"], [-1234.5, 0, 2.5]),
    (Decimal, [" CHF 1’234.50 ", " CHF -1'234.50 ", " CHF -   ", "CHF 12.–"], [1234.5, -1234.5, 0, 12]),
    (Decimal, [" R$ 1.234,50 ", "-R$ 0,50 ", " R$ -   "], [1234.5, -0.5, 0]),
    (float, [" 1 234,50 kr ", " kr. -5,25 ", "kr.50", " -   kr. "], [1234.5, -5.25, 50, 0]),
    (float, ["-1 234,50 zł", " -   zł "], [-1234.5, 0]),
    (float, ["1 234,50р.", "-р."], [1234.5, 0]),
    (float, [" R1 234,50 ", "-R5,00", " R-   "], [1234.5, -5, 0]),
    (float, ["\u200f₪ \u200e-1,234.50"], [-1234.5]),
    (int, [" ￥1,234,567 ", " ¥-1,234 ", " ¥- "], [1234567, -1234, 0]),
    (int, ["Rs.500", " Rs. 12,34,567.00 "], [500, 1234567]),
    (Decimal, ["1.250", "0.125"], [1.25, 0.125]),
    (float, ["1.250", "2"], [1.25, 2]),
    (float, ["1,250", "0,125"], [1.25, 0.125]),
    (int, ["1,234", "12,34,567", "1'000", "7.0", " 007 "], [1234, 1234567, 1000, 7, 7]),
    (int, ["1,234", *["1"] * 1500, "1,000,000"], [1234, *[1] * 1500, 1000000]),
    (str, ["NA", "null", "007", " x ", "'tis", "=1+1", ""], ["NA", "null", "007", " x ", "'tis", "=1+1", ""]),
    (bool, ["TRUE", "False", "yes", "0"], [True, False, True, False]),
    (date, ["03/04/2026", "13/04/2026"], [date(2026, 4, 3), date(2026, 4, 13)]),
    (date, ["3/4/2026", "4/13/2026"], [date(2026, 3, 4), date(2026, 4, 13)]),
    (date, ["04.03.2026", "2026/3/4", "20260304", "4 Mar 2026", "March 4th, 2026"], [date(2026, 3, 4)] * 5),
    (date, ["2026-03-04 00:00:00", "04-MAR-2026", "Wednesday, March 4, 2026"], [date(2026, 3, 4)] * 3),
    (datetime, ["3/14/2026 3:05 PM", "2026-03-14 15:05", "2026-03-14T15:05:00"], [datetime(2026, 3, 14, 15, 5)] * 3),
    (datetime, ["2026-03-14 00:05:00 UTC", "2026-03-14 02:05:00+02"], [datetime(2026, 3, 14, 0, 5, tzinfo=UTC)] * 2),
    (time, ["9:05", "12:30 am", "12:30:01 PM"], [time(9, 5), time(0, 30), time(12, 30, 1)]),
]
AMBIGUOUS = [
    (Decimal, ["1,234"], ["--decimal", "comma"], [Decimal("1.234")]),
    (Decimal, ["1.234 €"], ["--decimal", "comma"], [1234]),
    (Decimal | None, ["-", "$-"], ["--null", "-"], [None, 0]),
    (int, ["-", "1"], ["--zero", "-"], [0, 1]),
    (int, ["1,234"], ["--decimal", "point"], [1234]),
    (int, ["1.000"], ["--decimal", "comma"], [1000]),
    (date, ["03/04/2026"], ["--date-format", "%d/%m/%Y"], [date(2026, 4, 3)]),
    (date, ["3/14/26", "2026-01-02"], ["--date-format", "%m/%d/%y"], [date(2026, 3, 14), date(2026, 1, 2)]),
    (datetime, ["03/04/2026 9:30"], ["--date-format", "%m/%d/%Y"], [datetime(2026, 3, 4, 9, 30)]),
    (datetime, ["03/04/2026 9.30"], ["--date-format", "%m/%d/%Y %H.%M"], [datetime(2026, 3, 4, 9, 30)]),
]
WRONG = [
    (date, ["13/04/2026", "04/13/2026"], [], "both orders"),
    (date, ["46085"], [], "count of days"),
    (date, ["31/02/2026"], [], "not a day in the calendar"),
    (date, ["2026-03-04 10:00"], [], "zero time"),
    (date, ["3/14/2026"], ["--date-format", "%d/%m/%Y"], "which --date-format gives"),
    (Decimal, ["1.5", "1,5", "1,500"], [], "ambiguous"),
    (Decimal, ["1.5"], ["--decimal", "comma"], "not a number with a decimal comma"),
    (Decimal, ["1,2,3"], [], "not a number"),
    (float, ["1e999"], [], "line 2"),
    (Decimal, ["US$1", "CA$1"], [], "mixes $ and CA$"),
    (Decimal, ["1 SEK", "- NOK"], [], "mixes NOK and SEK"),
    *((Decimal, [cell], [], "not a number") for cell in ("5 M$", "5 k€", "3.00 CR", "12 PCS", "1€50", "$", "$()")),
    *((Decimal, [cell], [], "not a number") for cell in ("-$(1)", "$(1", "$1 €", "$--", "(-1)")),
]


@pytest.fixture
def column(plain_db, terminal):
    def of(kind, cells):
        class Thing(plain_db.base(), index=True):
            id: int = Field(primary_key=True)
            value: kind

        return terminal(Thing), Thing, "id,value\n" + "".join(f'{n},"{cell}"\n' for n, cell in enumerate(cells))

    return of


@pytest.mark.parametrize(("kind", "cells", "values"), VALUES)
def test_values_as_people_write_them(column, kind, cells, values):
    rlj, Thing, content = column(kind, cells)
    rlj.load(Thing, content)
    assert stored(Thing) == list(enumerate(values))


@pytest.mark.parametrize(("kind", "cells", "options", "values"), AMBIGUOUS)
def test_an_ambiguous_value_is_not_guessed(column, kind, cells, options, values):
    rlj, Thing, content = column(kind, cells)
    message = rlj.refuses(Thing, content)
    assert f"line 2, column value: '{cells[0][:7]}" in message and options[0] in message
    rlj.load(Thing, content, *options)
    assert stored(Thing) == list(enumerate(values))


@pytest.mark.parametrize(("kind", "cells", "options", "cause"), WRONG)
def test_a_wrong_value_is_refused(column, kind, cells, options, cause):
    rlj, Thing, content = column(kind, cells)
    assert cause in rlj.refuses(Thing, content, *options)


def test_a_point_is_ambiguous_beside_semicolons(rlj, Sale):
    assert "--decimal comma if it is 1234" in rlj.refuses(Sale, "id;full_name;total\n1;x;1.234\n")


NOT_THAT_NUMBER = {
    "id,size\n1,1e999\n": "line 2, column size: 1e999 is too large",
    '{"id": 1, "size": "-1e999"}': "line 1, column size: -1e999 is too large",
    '{"id": 1, "size": true}': "line 1, column size: true is not a number",
    "id,size\n1,$5\n2,6\n3,€5\n": "line 4, column size: The column mixes $ and €",
}


@pytest.mark.parametrize("content", NOT_THAT_NUMBER)
def test_a_number_that_would_be_misread_is_refused(terminal, plain_db, content):
    class Part(plain_db.base(), index=True):
        id: int = Field(primary_key=True)
        size: float | None

    assert NOT_THAT_NUMBER[content] in terminal(Part).refuses(Part, content)
