"""The mathematics and the two files of ``fedrf-once``: the target announces features, and each source answers once.

It takes no gradient steps and needs no server, so it is no ``Method``. Its three steps are ``invitation.invite``,
``summary.summarize`` and ``solution.solve``, and ``run/once_steps.py`` takes them on a site's data. Only bytes pass
between them, whether an engine or a person carries those. docs/one-round.md gives the reasons.
"""
