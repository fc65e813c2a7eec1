def after(page):
    assert page.app.queue("emails").add("welcome", None).state == "waiting"
