# Embeddings of a table's columns, and an ensemble of small networks. The default for data=table.
name: tabular
