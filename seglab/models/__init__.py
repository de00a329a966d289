"""The shipped networks, the wrappers around any network, and the loading of initial weights."""
