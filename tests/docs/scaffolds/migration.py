def after(page):
    import celery

    assert celery.Celery is page.chervil.Celery
