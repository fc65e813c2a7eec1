from celery import shared_task
from celery.contrib.django.task import DjangoTask
from celery.utils.log import get_task_logger

from shop.models import Order, note

logger = get_task_logger(__name__)


class CardDeclined(Exception):
    pass


class AuditedTask(DjangoTask):
    def on_success(self, retval, task_id, args, kwargs):
        note(f"{self.name} gave {retval!r}")

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note(f"{self.name} raised {einfo.type.__name__}")


@shared_task(bind=True, base=AuditedTask, autoretry_for=(ConnectionError,), default_retry_delay=0.1)
def charge(self, order_id):
    order = Order.objects.get(pk=order_id)
    if order.total > 1000:
        raise CardDeclined("over the limit")
    if self.request.retries == 0:
        raise ConnectionError("the bank is busy")
    order.is_paid = True
    order.save()
    logger.warning("Charged order %s", order_id)
    send_receipt.delay_on_commit(order_id)
    return order.total


@shared_task(bind=True, ignore_result=True)
def send_receipt(self, order_id):
    queue = self.request.delivery_info["routing_key"]
    note(f"receipt for order {order_id} of {self.request.tenant}, through {queue}")


@shared_task
def price(order_id):
    return Order.objects.get(pk=order_id).total


@shared_task
def total(prices):
    return sum(prices)


@shared_task
def count_stock(warehouse):
    note(f"counted {warehouse}")
