import gzip
import re
from pathlib import Path

import numpy as np
import pytest

from easyfl_ext.datasets.readers.table_files import read_ratings
from easyfl_ext.errors import DataError
from easyfl_ext.version import begun_in

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

MOVIELENS = Path(__file__).parents[4] / "shared/data/ml-latest-small"
HEADER = "userId,movieId,rating,timestamp\n"
BODY = "2,30,4.5,881250949\n10,4,3,881250950\n2,4,0,881250951\n10,30,5,881250952\n"
FORMS = {
    "ratings.csv": HEADER + BODY,
    "u.data": BODY.replace(",", "\t"),
    "ratings.dat": BODY.replace(",", "::"),
    "titled.dat": "Ratings of 2024\n\n" + BODY.replace(",", "::"),
    "reversed.csv": HEADER + "".join(reversed(BODY.splitlines(keepends=True))),
    "german.csv": "\ufeffExport\nUser;admin\n\n" + (HEADER + BODY).replace(",", ";").replace(".", ",") + ";;;\n",
    "shop.txt": "Stars|note|Product ID|customer_id\n4.5||30|2\n3|ok|4|10\n0||4|2\n5||30|10\n",
}


def write(folder, content, name="ratings.csv"):
    (folder / name).write_text(content, encoding="utf-8")
    return folder / name


def assert_is_canonical(ratings):
    assert (ratings.user_ids, ratings.item_ids) == (["10", "2"], ["30", "4"])
    assert (ratings.users.tolist(), ratings.items.tolist()) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert ratings.values.tolist() == [5, 3, 4.5, 0]
    assert (ratings.users.dtype, ratings.items.dtype, ratings.values.dtype) == (np.int32, np.int32, np.float32)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_ratings_as_a_file_and_in_a_folder(tmp_path, caplog, name):
    write(tmp_path, "About the data", "README.txt")
    assert_is_canonical(read_ratings(write(tmp_path, FORMS[name], name)))
    assert_is_canonical(read_ratings(tmp_path))
    assert not caplog.text


def test_parquet(tmp_path):
    columns = {"user": [2, 10, 2, 10], "tags": [[1]] * 4, "item": ["30", "4", "4", "30"], "score": [4.5, 3, 0, 5]}
    parquet.write_table(pa.table(columns), tmp_path / "data.bin")
    assert_is_canonical(read_ratings(tmp_path))


def test_the_column_order_of_another_headerless_file_must_be_stated(tmp_path):
    with pytest.raises(DataError, match=r"no header.*data\.columns=\[user,item,rating\]"):
        read_ratings(write(tmp_path, BODY))
    with begun_in(2):
        assert_is_canonical(read_ratings(write(tmp_path, BODY)))


@pytest.mark.parametrize(
    "content",
    [
        BODY.replace(",", " "),
        BODY.replace(",", " ").replace(".", ","),
        (HEADER + BODY).replace(",", "   ").replace("\n", " \n "),
        "2 30 4.5\n10 4 3\n2 4 0\n10 30 5",
    ],
)
def test_spaces_separate_ratings(tmp_path, content):
    names = ["user", "item", "rating", "time"][: len(content.split("\n")[0].split())]
    assert_is_canonical(read_ratings(write(tmp_path, content), columns=[] if "user" in content else names))


def test_a_compressed_file_is_chosen_in_a_folder(tmp_path):
    write(tmp_path, "movieId,title\n4,Heat\n", "movies.csv")
    (tmp_path / "ratings.csv.gz").write_bytes(gzip.compress(FORMS["ratings.csv"].encode()))
    assert_is_canonical(read_ratings(tmp_path))


def test_stated_columns_and_codes(tmp_path, caplog):
    path = write(tmp_path, "30 2 4.5\n4 10 3\n4 2 0\n77 5 99\n30 10 5\n")
    assert_is_canonical(read_ratings(path, columns=["item", "user", "rating"], missing_values=[99]))
    assert not caplog.text


@pytest.mark.parametrize("spelling", ["2.0", "1.2E+11", "1 000", "NaN"])
def test_an_id_that_an_export_has_changed_is_refused_unless_it_is_meant(tmp_path, spelling):
    path = write(tmp_path, f"{HEADER}{BODY}{spelling},4,1,1\n1000,4,1,1\n")
    with pytest.raises(DataError, match=re.escape(f"line 6, column 'userId': the id '{spelling}'")):
        read_ratings(path)
    assert spelling in read_ratings(path, real_values=[spelling]).user_ids


def test_choosing_the_file_in_a_folder(tmp_path):
    with pytest.raises(DataError, match="holds no table"):
        read_ratings(tmp_path)
    write(tmp_path, "movieId,title\n4,Heat\n", "movies.csv")
    write(tmp_path, "userId,movieId,tag\n2,4,long\n", "tags.csv")
    with pytest.raises(DataError, match=r"several tables \(movies.csv, tags.csv\)"):
        read_ratings(tmp_path)
    write(tmp_path, FORMS["u.data"], "u.data")
    assert_is_canonical(read_ratings(tmp_path))


def test_named_columns(tmp_path):
    path = write(tmp_path, "Wer,Was,Note,rating\n" + BODY)
    assert_is_canonical(read_ratings(path, "wer", "WAS", "note"))
    with pytest.raises(DataError, match=r"no column.*data\.user_column to one of: 'Wer'"):
        read_ratings(path)
    with pytest.raises(DataError, match="Did you mean 'Note'"):
        read_ratings(path, "wer", "was", "noten")
    with pytest.raises(DataError, match="different columns"):
        read_ratings(path, "wer", "Wer")


def test_two_usual_names_for_one_role_are_not_guessed_between(tmp_path):
    with pytest.raises(DataError, match=r"data\.rating_column to one of: 'rating', 'score'"):
        read_ratings(write(tmp_path, "user,item,rating,score\n" + BODY))


def test_ids_are_text(tmp_path):
    ids = ["007", "7", "7.0", "A", "NA", "a", "null", "é"]
    path = write(tmp_path, "user,item,rating\n" + "".join(f"{i},{i},1\n" for i in reversed(ids)))
    ratings = read_ratings(path, real_values=["7.0"])
    assert ratings.user_ids == ratings.item_ids == ids


def test_the_last_rating_of_a_pair_counts(tmp_path, caplog):
    rows = np.random.default_rng(0).integers(0, 6, (2000, 3)).tolist()
    ratings = read_ratings(write(tmp_path, "user,item,rating\n" + "".join(f"{u},{i},{r}\n" for u, i, r in rows)))
    last = {(user, item): rating for user, item, rating in rows}
    assert ratings.values.tolist() == [last[pair] for pair in sorted(last)]
    assert len(caplog.records) == 1 and f"{2000 - 36} left out" in caplog.text


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("3,4,,1", r"missing.*highest"),
        ("3,4,NaN,1", r"missing.*highest"),
        ("3,4,good,1", r"'good' is not a number.*remove the row.*highest"),
        ("3,4,5.5,1", r"'5\.5' is outside.*set highest"),
        ("3,4,-1,1", r"'-1' is outside.*highest"),
        (",4,3,1", "'userId': the id is empty"),
        ("3, ,3,1", "'movieId': the id is empty"),
        ("3,4", "has 2 cells"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, problem):
    with pytest.raises(DataError, match=f"line 8.*{problem}"):
        read_ratings(write(tmp_path, f"Title\n{HEADER}{BODY}\n{row}\n"))


@pytest.mark.parametrize("row", ["3::4\n", "ann::4\n"])
def test_a_cut_first_row_is_not_taken_for_a_title(tmp_path, row):
    with pytest.raises(DataError, match=r"line 1.*has 2 cells"):
        read_ratings(write(tmp_path, row + FORMS["ratings.dat"]))


def test_scale_and_decimal_mark_are_options(tmp_path):
    path = write(tmp_path, "user;item;rating\na;b;8,125\n")
    with pytest.raises(DataError, match=r"data\.decimal"):
        read_ratings(path, highest=10)
    assert read_ratings(path, highest=10, decimal=",").values.tolist() == [8.125]


@pytest.mark.skipif(not MOVIELENS.exists(), reason="MovieLens ml-latest-small is not beside the checkout")
@pytest.mark.slow
def test_movielens():
    ratings = read_ratings(MOVIELENS)
    assert (len(ratings), len(ratings.user_ids), len(ratings.item_ids)) == (100_836, 610, 9724)
    users, items = np.array(ratings.user_ids, dtype=int), np.array(ratings.item_ids, dtype=int)
    found = np.column_stack([users[ratings.users], items[ratings.items], ratings.values])
    plain = np.loadtxt(MOVIELENS / "ratings.csv", delimiter=",", skiprows=1, usecols=(0, 1, 2))
    assert sorted(found.tolist()) == sorted(plain.tolist())
