# The shop's rules for its agent's actions, restated from the retail system messages of tau-bench
# and tau2-bench.
#
# Not expressed: hand over to a person exactly when no tool can help. That is a judgement of meaning.
# Not expressed: ask whether the list of items is complete. That has too many wordings for a pattern.
# Not expressed: make one call in a reply, with no text. A condition sees a call, not its reply.
default: allow
history: conversation

let:
  said_yes: >-
    user_said.matches('(?i)\\b(yes|yeah|yep|sure|ok|okay|confirm|confirmed|correct|agree|proceed|go ahead|go with|do it|do that|sounds good)\\b')
  identified: calls.filter(c, c.tool.startsWith('find_user_id') && c.status == 'ok').map(c, c.result)
  order: latest('order_id', args.order_id)
  first_payment: order.payment_history[0]
  # A gift card that no result has shown is left to the tool.
  method: latest('id', args.payment_method_id)
  by_gift_card: method != null && method.source == 'gift_card'
  old_items: args.item_ids.map(id, order.items.filter(item, item.item_id == id).last())
  catalogue: >-
    calls.filter(c, c.tool == 'get_product_details' && c.status == 'ok').map(c, c.result)
  # For each new item, the product that it is a variant of.
  new_products: args.new_item_ids.map(id, catalogue.filter(p, id in p.variants).last())
  new_items: >-
    args.new_item_ids.map(id, catalogue.filter(p, id in p.variants).map(p, p.variants[id]).last())
  items_are_known: (old_items + new_items).all(item, item != null)
  old_kinds: old_items.map(item, item.product_id)

rules:
  # Every request
  - name: identify-first
    tool: [get_user_details, get_order_details, cancel_*, modify_*, return_*, exchange_*]
    when: size(identified) == 0
    then: block
    reason: First find the customer by their email, or by their name and zip code.
  - name: one-customer
    tool: [get_user_details, modify_user_address]
    when: size(identified) > 0 && args.user_id != identified[0]
    then: block
    reason: This conversation is with another customer.
  - name: explicit-yes
    mode: log  # a pattern only approximates what the customer meant
    tool: [cancel_*, modify_*, return_*, exchange_*]
    when: "!said_yes"
    then: confirm
    reason: The customer has not agreed to this change in their latest message.
  - name: order-first
    tool: &orders [cancel_*, modify_pending_*, return_*, exchange_*]
    when: order == null
    then: block
    reason: Look the order up first.
  - name: own-order
    tool: *orders
    when: size(identified) > 0 && order.user_id != identified[0]
    then: block
    reason: The order is another customer's.

  # Cancelling
  - name: cancel-while-pending
    tool: cancel_pending_order
    when: order.status != 'pending'
    then: block
    reason: The order is past cancelling.
  - name: reason-to-cancel
    tool: cancel_pending_order
    when: "!(args.reason in ['no longer needed', 'ordered by mistake'])"
    then: block
    reason: The shop does not accept that reason.

  # Changing
  - name: items-change-once
    tool: &swaps [modify_pending_order_items, exchange_delivered_order_items]
    when: "called(tool.name, {'order_id': args.order_id})"
    then: block
    reason: This order's items have been changed already.
  - name: change-while-pending
    tool: modify_pending_*
    when: order.status != 'pending'
    then: block
    reason: The order is past changing.
  - name: another-payment-method
    tool: modify_pending_order_payment
    when: args.payment_method_id == first_payment.payment_method_id
    then: block
    reason: The order is paid that way already.
  - name: gift-card-covers-order
    tool: modify_pending_order_payment
    when: by_gift_card && method.balance < first_payment.amount
    then: block
    reason: The gift card holds less than the order's total.

  # Changing or exchanging items
  - name: same-product
    tool: *swaps
    when: "!items_are_known || new_products.map(p, p.product_id) != old_kinds"
    then: block
    reason: Replace each of the order's items with a variant of it that you have looked up.
  - name: another-variant
    tool: *swaps
    when: args.item_ids.zip(args.new_item_ids).exists(pair, pair[0] == pair[1])
    then: block
    reason: An item cannot be replaced with itself.
  - name: in-stock
    tool: *swaps
    when: new_items.exists(item, item != null && !item.available)
    then: block
    reason: A new item is out of stock.
  - name: gift-card-covers-difference
    tool: *swaps
    when: >-
      by_gift_card && items_are_known
      && method.balance < new_items.map(i, i.price).sum() - old_items.map(i, i.price).sum()
    then: block
    reason: The gift card holds less than the difference in price.

  # Returning and exchanging
  - name: return-once-delivered
    tool: return_delivered_order_items
    when: order.status != 'delivered'
    then: block
    reason: The order is not in the state of delivered.
  - name: refund-destination
    tool: return_delivered_order_items
    when: >-
      args.payment_method_id != first_payment.payment_method_id
      && !args.payment_method_id.startsWith('gift_card')
    then: block
    reason: Refund to the method that paid, or to one of the customer's gift cards.
  - name: exchange-once-delivered
    tool: exchange_delivered_order_items
    when: order.status != 'delivered'
    then: block
    reason: The order is not in the state of delivered.
