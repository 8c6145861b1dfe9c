"""Works out which conversation a request belongs to, and tells it when its state on the server is gone."""
