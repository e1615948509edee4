"""The IPU engine, and a simulator of the popxl API that it is written against."""
