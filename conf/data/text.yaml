# A text file or a folder of them, named by path. Without one: the language reference that comes with Python.
name: text
