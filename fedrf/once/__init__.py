"""``fedrf-once``: the target announces the features, each source answers once, and the target solves alone.

It takes no gradient steps and needs no server, so it is no ``Method``. Its three steps are ``invitation.invite``,
``summary.summarize`` and ``solution.solve``. Only bytes pass between them, whether an engine or a person carries
those. docs/one-round.md gives the reasons.
"""
