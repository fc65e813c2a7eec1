"""What operators use: the command line in `cli`, and the dashboard and HTTP API in `web`."""
