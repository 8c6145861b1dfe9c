"""Lets another replica carry on a call whose own replica has gone."""
