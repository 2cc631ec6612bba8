"""The table as users write it: a CSV file or a DataFrame."""

import csv
import io
import os
import re
import unicodedata
import warnings
from itertools import islice, zip_longest
from pathlib import Path

import pandas as pd

from ..messages import some
from . import folders
from .table import text

SUFFIXES = (".csv", ".tsv", ".txt")
COLUMNS = {  # ours, and the usual other names, in letters alone
    "image": r"(image|img|file|photo|picture)s?(name|path|file|filename|filepath|id)?|(full|relative|rel)?path|fname",
    "label": r"(label|class|category)(name)?|labels|classes|target|diagnosis|species|y",
    "split": r"(data)?split|set|subset|partition|usage|phase|is(valid|val|test|train)",
    "group": r"(group|pat|patient|subject|participant|site|case|lesion|slide)s?(u?id|no|nr|num|number|name|code)?",
}
EMPTY = r"|#?N/A|#n/a|nan|NaN|#[A-Z/0]+[!?]"  # as spreadsheets and pandas write it
HEADER_WITHIN = 30  # rows


def read(path: Path) -> pd.DataFrame:
    """A sheet's cells as text, from below its header, indexed by the row numbers that a spreadsheet shows."""
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    headers = [(number, separator) for separator in ",;\t" if (number := _header_row(content, separator)) is not None]
    if headers:
        number, separator = max(headers)  # one higher up is a title
        lines = io.StringIO(content)
        rows = csv.reader(islice(lines, number, None), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            columns = zip_longest(header := next(rows), *rows, fillvalue="")
        except csv.Error as error:
            raise ValueError(f"{path} has an unclosed or stray quote, by line {number + rows.line_num}.") from error
        cells = pd.DataFrame(dict(enumerate(columns)), dtype=object)
        return _under_header(path, cells.set_axis(cells.index + number + 1), len(header))
    raise ValueError(
        f"{path} has no header with a column for the image and one for its label. Name them 'image' and 'label', and "
        f"separate them by commas, semicolons or tabs. It begins: {content[:100]!r}"
    )


def _header_row(content: str, separator: str) -> int | None:
    for number, line in enumerate(content.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]):
        if _matches(cells := line.split(separator), "image") and _matches(cells, "label"):
            return number
    return None


def _under_header(path: Path, cells: pd.DataFrame, width: int) -> pd.DataFrame:
    if len(long := cells.index[(cells.iloc[:, width:] != "").any(axis=1)]):
        raise ValueError(
            f"{path}: row {long[0]} has more cells than the header. Quote any text with a separator in it."
        )
    return cells.iloc[1:, :width].set_axis(cells.iloc[0, :width].tolist(), axis=1)


def tidy(name: str, cells: pd.DataFrame, root: Path) -> pd.DataFrame:
    """The table that these cells describe. Whatever could mean two things is refused."""
    if any(cells.index.names) and not set(cells.index.names) & set(cells.columns):
        cells = cells.reset_index()
    header = [str(column) for column in cells.columns]
    places = {ours: place for ours in COLUMNS if (place := _place(name, header, ours)) is not None}
    if "split" not in places:  # under any other name, it shows by its values
        roles = [set(map(folders.role, column.astype(str).unique()[:10])) for _, column in cells.items()]
        found = [place for place, own in enumerate(roles) if {"train"} < own - {None} and place not in places.values()]
        places |= {"split": found[0]} if found else {}
    table = cells.iloc[:, list(places.values())].set_axis(list(places), axis=1).astype(object)
    table = table.where(table.notna(), "").map(lambda cell: text(cell).strip())
    if not len(table := table[(table != "").any(axis=1)]):
        raise ValueError(f"{name} lists no image.")
    table = table.loc[:, (table != "").any() | table.columns.isin(["image", "label"])]
    if "split" in table:
        flag = re.sub(r"[\W_]", "", header[places["split"]].lower())
        if flag.startswith("is"):  # such as fastai's is_valid
            yes, no = ("train", "test") if flag == "istrain" else ("test", "train")
            table = table.assign(split=table.split.str.lower().replace({"true": yes, "1": yes, "false": no, "0": no}))
        table = _with_splits(name, table)
    for column in table:
        _refuse(
            name,
            f"these rows have no {column}. Fill each cell, also merged ones",
            table[table[column].str.fullmatch(EMPTY)],
        )
    for column in {"label", "group"} & set(table):
        spellings = table[table[column].str.len() > 1].drop_duplicates(column)
        alike = spellings[spellings[column].str.casefold().duplicated(keep=False)]
        _refuse(name, f"these {column}s differ only in case. Spell each one way", alike)
    table = table.assign(image=[_path(root, image) for image in table.image]).drop_duplicates()
    absent = table[[not os.path.isfile(root / image) for image in table.image]]  # noqa: PTH113  (it never raises)
    _refuse(name, f"these rows name no file. Give each file's whole name, as a path from {root}", absent)
    _refuse(name, "these rows disagree about one file", table[table.image.duplicated(keep=False)].sort_values("image"))
    if "split" in table and "group" in table:
        torn = table[table.groupby("group").split.transform("nunique") > 1].drop_duplicates(["group", "split"])
        advice = "Move them, or drop the split column and let load_data split by group"
        _refuse(name, f"these groups lie in both splits. {advice}", torn.sort_values("group"))
    return table


def _matches(header: list[str], ours: str) -> list[int]:
    return [
        place for place, cell in enumerate(header) if re.fullmatch(COLUMNS[ours], re.sub(r"[\W_]", "", cell.lower()))
    ]


def _place(name: str, header: list[str], ours: str) -> int | None:
    places = _matches(header, ours)
    if ours != "group":  # a column called group may be a batch, and must not silence one of patients
        places = [place for place in places if header[place].strip().lower() == ours] or places
    if len(places) > 1:
        found = " or ".join(repr(header[place]) for place in places)
        raise ValueError(f"{name}: the {ours} could be in {found}. Keep only one of them, or rename the others.")
    if not places and ours in ("image", "label"):
        raise ValueError(f"{name} needs a column {ours!r}, and has: {', '.join(header)}.")
    return places[0] if places else None


def _with_splits(name: str, table: pd.DataFrame) -> pd.DataFrame:
    roles = table.split.map({value: folders.role(value) for value in table.split.unique()})
    _refuse(name, "the split must be train, val or test, and in these rows is not", table[roles.isna()])
    if not (roles == "train").any():
        return table.drop(columns="split")  # a sheet of images to score
    held = next((role for role in folders.HELD if (table.label[roles == role] != "").any()), None)
    if (unused := ~roles.isin(["train", held])).any():
        warnings.warn(f"{name}: not used: the rows of {', '.join(table.split[unused].unique())}", stacklevel=4)
    table = table.assign(split=roles.where(roles == "train", "test"))[~unused]
    return table if held else table.drop(columns="split")


def _path(root: Path, image: str) -> str:
    """As the file system spells it, which on a disk written by macOS may be with decomposed accents."""
    path = os.path.normpath(os.path.expanduser(image.replace("\\", "/")))  # noqa: PTH111
    other = unicodedata.normalize("NFD", path)
    return Path(other if other != path and not (root / path).exists() else path).as_posix()


def _refuse(name: str, problem: str, rows: pd.DataFrame) -> None:
    if len(rows):
        lines = [f"row {number}: {', '.join(repr(cell[:200]) for cell in row)}" for number, *row in rows.itertuples()]
        raise ValueError(f"{name}: {problem}:\n{some(lines, 10)}")
