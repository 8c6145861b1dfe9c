"""Where the two sides meet: a call goes in; notifications, questions and one outcome come out. No I/O."""
