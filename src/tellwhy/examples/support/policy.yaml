default: allow
history: conversation
let:
  order: latest('order_id', args.order_id)
rules:
  - name: only-pending
    tool: cancel_order
    when: order == null || order.status != 'pending'
    then: block
    reason: Only an order that was looked up, and is still pending, can be cancelled.
  - name: customer-confirms
    tool: cancel_order
    then: confirm
    reason: The customer confirms each cancellation.
  - name: no-more-than-paid
    tool: refund
    when: order == null || order.status != 'cancelled' || args.amount > order.total
    then: block
    reason: Only a cancelled order is refunded, with at most its total.
  - name: daily-cap
    tool: refund
    limit: {sum: args.amount, per: user.id, within: 24h, max: 500}
    then: block
    reason: A customer is refunded at most 500 a day.
  - name: large-refund
    tool: refund
    when: args.amount > 100
    then: ask
    reason: A refund over 100 needs a supervisor.
