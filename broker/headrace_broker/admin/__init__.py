"""Operations that span brokers: describing, resetting offsets, browsing records, and backups.

The HTTP routes in `web/` check ACLs and then call these modules, which forward the work to
partition leaders and group coordinators. So any broker can serve any request. Most modules hold
both the calling side and the handler of their RPCs, and `handlers.py` registers the handlers.

Read `reports.py` first, as a typical example.
"""
