"""Determines the rules of a table from the user's statements and the training data.

resolve.py is the entry point. It calls translate.py for the declared rules, detect.py for the
others, and format.py for the text of the detected rules.
"""
