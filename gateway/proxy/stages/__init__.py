"""The handlers that wrap the bridge. `proxy/pipeline.py` lists them in order."""
