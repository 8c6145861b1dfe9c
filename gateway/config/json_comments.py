"""Makes JSON with comments and tabs readable for the YAML parser, which gives the line of each value."""

import pyparsing as pp


def _blank(found: pp.ParseResults) -> str:
    """Lines and columns stay as they are, for error messages."""
    return "\n".join(" " * len(line) for line in "".join(found).split("\n"))


_COMMENT = pp.c_style_comment | "//" + pp.rest_of_line
_PIECE = (
    pp.Word(" \n,:{}[]")
    | pp.dbl_quoted_string
    | pp.QuotedString("'", unquote_results=False)
    | pp.Combine(_COMMENT | "\t").add_parse_action(_blank)
    | (pp.Word(pp.nums + "+-.eE") | pp.one_of("true false null")) + pp.FollowedBy(_COMMENT)
    # An unquoted word of YAML, such as a URL or a glob, holds no comment.
    | pp.CharsNotIn(" \t\n,{}[]\"'")
).leave_whitespace()


def without_comments(text: str) -> str:
    return _PIECE.transform_string(text)
