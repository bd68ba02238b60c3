"""A round's two sides, the server and the client, and the messages between them."""
