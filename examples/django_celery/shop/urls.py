from celery import chord
from celery.result import AsyncResult
from django.http import JsonResponse
from django.urls import path

from shop import tasks
from shop.models import Order


def buy(request):
    order = Order.objects.create(total=request.POST["total"])
    return JsonResponse({"task": tasks.charge.delay(order.pk).id})


def report(request):
    prices = [tasks.price.s(pk) for pk in Order.objects.values_list("pk", flat=True)]
    return JsonResponse({"task": chord(prices)(tasks.total.s()).id})


def status(request, task_id):
    result = AsyncResult(task_id)
    return JsonResponse({"state": result.state, "result": repr(result.result)})


urlpatterns = [path("buy", buy), path("report", report), path("status/<task_id>", status)]
