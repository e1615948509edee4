# As torch's Adafactor: row and column statistics in place of a second moment.
name: adafactor
