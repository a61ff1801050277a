"""The processes that hold the ends of a link: starting them, finding them, talking to them."""
