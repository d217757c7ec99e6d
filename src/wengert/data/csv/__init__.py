"""The reader behind `Dataset.from_csv`. It accepts files as spreadsheets and databases of any locale write them."""
