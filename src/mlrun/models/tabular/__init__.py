"""`model=tabular`: embeddings of a table's columns, and an ensemble of small networks that train as one."""
