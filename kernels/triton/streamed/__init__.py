"""The streamed route's one kernel."""
