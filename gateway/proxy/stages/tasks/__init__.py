"""The outermost stage. It presents a running call to the client as a task, and serves the requests about tasks."""
