"""Lets one script hold several models, of which its argument picks one."""

import sys

_CASES = {}


def case(function):
    _CASES[function.__name__] = function
    return function


def chosen():
    return _CASES[sys.argv[1]]()
