"""The two forms of a computation: programs as users write them, and graphs of core ops."""
