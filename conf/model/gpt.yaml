# A small transformer that predicts the next byte or character of data=text.
name: gpt
