"""The one home of torch's private names, and of what differs from torch 2.11 to 2.13.

It is divided by what an import costs, and by who needs it. Every export carries `core`, and few need more.
"""
