from vendimia.report.freshness import stamp


def render(w, p, n):
    return stamp(w, n)
