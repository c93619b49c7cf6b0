default: allow
rules:
  - {name: large, tool: refund, when: args.amount > 500, then: block, reason: That is for finance.}
  - {name: review, tool: refund, when: args.amount > 100, then: ask, reason: Over 100 is reviewed.}
