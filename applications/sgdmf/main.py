"""Train a private recommender, and list a user's best items.

python applications/sgdmf/main.py [--user ID] [--run RUN_DIR] [key=value ...]
"""

import argparse

import easyfl_ext
from easyfl_ext.algorithms.sgdmf import Recommender


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a private recommender, and list a user's best items.")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="such as data.root=ratings.csv")
    parser.add_argument("--user", help="an id from the ratings; the first by default")
    parser.add_argument("--run", metavar="RUN_DIR", help="use this finished run, and train nothing")
    arguments = parser.parse_intermixed_args()
    if arguments.run and arguments.settings:
        parser.error("a finished run takes no settings")
    try:
        if arguments.run:
            result = easyfl_ext.open_run(arguments.run)
        else:
            result = easyfl_ext.run(easyfl_ext.load_config({"algorithm": "sgdmf"}, arguments.settings))
        recommender = Recommender(result)
    except easyfl_ext.EasyFLError as error:
        parser.exit(2, f"{error}\n")
    user = arguments.user or recommender.user_ids[0]
    note = "" if recommender.knows_user(user) else ", who is not in the data and is taken as an average user"
    print(f"{result.describe()}\n\nBest items for {user}{note}:")
    for item, rating in recommender.best_items(user):
        print(f"  {rating:.2f}  {item}")


if __name__ == "__main__":
    main()
