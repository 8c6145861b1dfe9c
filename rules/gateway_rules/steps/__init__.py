"""One module for each step between adjacent revisions, named after the newer one. Each exports `STEP`."""
