from django.db import models


class Order(models.Model):
    total = models.DecimalField(max_digits=8, decimal_places=2)
    is_paid = models.BooleanField(default=False)


class Event(models.Model):
    text = models.TextField()


def note(text):
    Event.objects.create(text=text)
