"""Steering the planner's default in tests, without forcing a route."""

from pathnet.kernels.planning import defaults, plan


def prefer(monkeypatch, *routes):
    """Make the first of `routes` that can serve a call its default, however small the call is.

    Unlike `use_route`, this leaves the fallbacks on, and lets other calls take other routes.
    """
    cheapest = defaults.route

    def route(request, backend):
        serving = dict(plan.candidates(request, backend))
        first = next((name for name in routes if name in serving), None)
        return (first, "preferred by a test") if first else cheapest(request, backend)

    monkeypatch.setattr(defaults, "route", route)
    plan.forget()
