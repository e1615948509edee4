# A CSV, TSV, Parquet, JSON Lines or xlsx file, named by path, with the column to predict named by target.
name: table
