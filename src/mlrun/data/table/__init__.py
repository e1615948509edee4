"""Tables: readers give Chunks of cells, `fitting` describes the columns as JSON, and `preprocessor` applies that."""
