"""All that runs in a candidate's process, apart from the protocol in `ipc` that it shares with the judge.

A candidate can reach everything here. So nothing here holds a seed, the reference's answers or a verdict, or imports
what does, and the judge checks whatever it reports.
"""
