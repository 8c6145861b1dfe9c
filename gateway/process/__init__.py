"""What a running gateway does beside serving calls: its route table, reloads, draining and the admin port."""
