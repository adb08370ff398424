"""Files of rows: JSON, CSV, Parquet, Arrow and tars. Nothing here knows what a row means."""
