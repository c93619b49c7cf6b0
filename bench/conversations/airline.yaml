# The airline's rules for its agent's actions, restated from the system messages of tau-bench and
# tau2-bench. A rule that only one of the two states is applied to both.
#
# Not expressed: hand over to a person exactly when no tool can help. That is a judgement of meaning.
# Not expressed: offer insurance before booking. A condition sees the agent's latest reply alone.
# Not expressed: add no bag that the customer has no use for. No record says what they need.
# Not expressed: make one call in a reply, with no text. A condition sees a call, not its reply.
default: allow
history: conversation

let:
  # The time that the system message states. With `now`, a live replay would be years late.
  clock: timestamp('2024-05-15T15:00:00')
  today: string(clock).split('T')[0]
  said_yes: >-
    user_said.matches('(?i)\\b(yes|yeah|yep|sure|ok|okay|confirm|confirmed|correct|agree|proceed|go ahead|go with|do it|do that|sounds good)\\b')

  trip: latest('reservation_id', args.reservation_id)
  customer_id: "has(args.user_id) ? args.user_id : trip.user_id"
  profiles: calls.filter(c, c.tool == 'get_user_details' && c.status == 'ok')
  lookup: profiles.filter(c, c.args.user_id == customer_id).last()
  profile: "lookup == null ? null : lookup.result"
  payments: "has(args.payment_methods) ? args.payment_methods.map(p, p.payment_id) : [args.payment_id]"

  old_legs: trip.flights.map(f, [f.flight_number, f.date])
  new_legs: args.flights.map(f, [f.flight_number, f.date])
  same_legs: size(old_legs) == size(new_legs) && new_legs.all(leg, leg in old_legs)
  # Each new leg as a search or a reservation showed it, with its airports.
  route: args.flights.map(f, latest('flight_number', f.flight_number))
  route_is_known: route.all(leg, leg != null)
  last_stop: "trip.flight_type == 'round_trip' ? trip.origin : trip.destination"

  statuses: calls.filter(c, c.tool == 'get_flight_status' && c.status == 'ok')
  trip_statuses: statuses.filter(c, [c.args.flight_number, c.args.date] in old_legs).map(c, c.result)
  airline_cancelled: "'cancelled' in trip_statuses"
  has_flown: >-
    trip_statuses.exists(s, s in ['flying', 'landed'])
    || (!airline_cancelled && trip.flights.exists(f, f.date < today))
  free_to_cancel: >-
    clock - timestamp(trip.created_at) <= duration('24h') || trip.cabin == 'business'
    || airline_cancelled

  party: "has(args.passengers) ? args : trip"
  bags_each: >-
    {'regular': 0, 'silver': 1, 'gold': 2}[profile.membership]
    + {'basic_economy': 0, 'economy': 1, 'business': 2}[party.cabin]
  # A gold member in business has three free bags in one edition, and four in the other.
  fewest_paid_bags: "[0, args.total_baggages - bags_each * size(party.passengers)].max()"
  most_paid_bags: "[0, args.total_baggages - [bags_each, 3].min() * size(party.passengers)].max()"

  seen_trips: >-
    calls.filter(c, c.tool == 'get_reservation_details' && c.status == 'ok').map(c, c.result)
    .filter(t, t.user_id == args.user_id)
  fits_cancellation: seen_trips.exists(t, args.amount == 100 * size(t.passengers))
  fits_delay: seen_trips.exists(t, args.amount == 50 * size(t.passengers))

rules:
  # Every change
  - name: explicit-yes
    mode: log  # a pattern only approximates what the customer meant
    tool: [book_reservation, cancel_reservation, update_reservation_*]
    when: "!said_yes"
    then: confirm
    reason: The customer has not agreed to this change in their latest message.
  - name: reservation-first
    tool: [cancel_reservation, update_reservation_*]
    when: trip == null
    then: block
    reason: Look the reservation up first.
  - name: own-reservation
    tool: [cancel_reservation, update_reservation_*]
    when: trip != null && profile == null && !user_messages.exists(m, m.contains(trip.user_id))
    then: block
    reason: Ask for the user id. It must be that of the reservation's owner.
  - name: saved-payment-methods
    tool: [book_reservation, update_reservation_flights, update_reservation_baggages]
    when: profile != null && !payments.all(id, id in profile.payment_methods)
    then: block
    reason: Use only payment methods that the profile holds.
  - name: bookable-flights
    tool: [book_reservation, update_reservation_flights]
    when: >-
      new_legs.exists(leg, (tool == 'book_reservation' || !(leg in old_legs)) && (leg[1] < today
      || statuses.exists(c, [c.args.flight_number, c.args.date] == leg && c.result != 'available')))
    then: block
    reason: That flight is no longer on sale.
  - name: bag-allowance
    tool: [book_reservation, update_reservation_baggages]
    when: >-
      profile != null
      && (args.nonfree_baggages < fewest_paid_bags || args.nonfree_baggages > most_paid_bags)
    then: block
    reason: Charge for exactly the bags beyond the allowance of this membership and cabin.

  # Booking
  - name: customer-first
    tool: book_reservation
    when: profile == null
    then: block
    reason: Get the user id and look the profile up first.
  - name: five-passengers
    tool: book_reservation
    when: size(args.passengers) > 5
    then: block
    reason: A reservation holds up to five people.
  - name: passenger-details
    tool: [book_reservation, update_reservation_passengers]
    when: >-
      !args.passengers.all(p, ['first_name', 'last_name', 'dob'].all(key, key in p && p[key] != ''))
    then: block
    reason: Each passenger needs both names and a date of birth.
  - name: one-certificate
    tool: book_reservation
    when: size(payments.filter(id, id.startsWith('certificate'))) > 1
    then: block
    reason: A booking takes no second certificate.
  - name: one-credit-card
    tool: book_reservation
    when: size(payments.filter(id, id.startsWith('credit_card'))) > 1
    then: block
    reason: A booking takes no second credit card.
  - name: three-gift-cards
    tool: book_reservation
    when: size(payments.filter(id, id.startsWith('gift_card'))) > 3
    then: block
    reason: A booking takes no fourth gift card.

  # Changing
  - name: basic-economy-keeps-its-flights
    tool: update_reservation_flights
    when: trip.cabin == 'basic_economy' && !same_legs
    then: block
    reason: In basic economy the cabin may change, and the flights may not.
  - name: same-journey
    tool: update_reservation_flights
    when: >-
      !same_legs && route_is_known && !(route.exists(leg, leg.origin == trip.origin)
      && [trip.destination, last_stop].all(stop, route.exists(leg, leg.destination == stop)))
    then: block
    reason: The new flights must serve the same origin and destination.
  - name: same-trip-type
    tool: update_reservation_flights
    when: >-
      !same_legs && route_is_known
      && route.exists(leg, leg.destination == trip.origin) != (trip.flight_type == 'round_trip')
    then: block
    reason: A round trip stays a round trip, and a one-way trip stays one way.
  - name: cabin-before-departure
    tool: update_reservation_flights
    when: args.cabin != trip.cabin && has_flown
    then: block
    reason: The cabin is fixed once the trip has begun.
  - name: change-paid-by-card
    tool: update_reservation_flights
    when: "!args.payment_id.matches('^(credit|gift)_card')"
    then: block
    reason: Settle a change of flights with a credit card or a gift card.
  - name: no-fewer-bags
    tool: update_reservation_baggages
    when: args.total_baggages < trip.total_baggages
    then: block
    reason: Bags cannot be taken off a reservation.
  - name: same-party-size
    tool: update_reservation_passengers
    when: size(args.passengers) != size(trip.passengers)
    then: block
    reason: The number of passengers is fixed.

  # Cancelling
  - name: cancel-before-departure
    tool: cancel_reservation
    when: has_flown
    then: block
    reason: Part of the trip has been flown. Hand over to a person.
  - name: grounds-to-cancel
    tool: cancel_reservation
    when: "!free_to_cancel && trip.insurance != 'yes'"
    then: block
    reason: >-
      It takes a booking under a day old, a business cabin, insurance, or a flight that the airline
      is known to have cancelled.
  - name: insured-reason
    mode: log  # a pattern only approximates what the customer meant
    tool: cancel_reservation
    when: >-
      !free_to_cancel && trip.insurance == 'yes' && !user_messages.exists(m,
      m.matches('(?i)\\b(health|sick|ill\\b|illness|unwell|not feeling well|medical|doctor|hospital|surgery|injur|flu\\b|covid|weather|storm|hurricane|snow|flood)'))
    then: block
    reason: Insurance covers health and weather, and the customer has named neither.

  # Compensation
  - name: compensation-on-request
    mode: log  # a pattern only approximates what the customer meant
    tool: send_certificate
    when: >-
      !user_messages.exists(m,
      m.matches('(?i)compensat|certificate|voucher|reimburs|refund|credit|gesture|make up for'))
    then: block
    reason: The customer has not asked for compensation.
  - name: facts-before-compensation
    tool: send_certificate
    when: profile == null || size(seen_trips) == 0
    then: block
    reason: Look up the profile and the reservation first.
  - name: who-is-compensated
    tool: send_certificate
    when: >-
      profile != null && profile.membership == 'regular'
      && !seen_trips.exists(t, t.insurance == 'yes' || t.cabin == 'business')
    then: block
    reason: A regular member needs insurance or a business cabin to be compensated.
  - name: compensation-for-disruption
    tool: send_certificate
    when: size(statuses) > 0 && !statuses.exists(c, c.result in ['cancelled', 'delayed'])
    then: block
    reason: None of the flights that were checked was cancelled or delayed.
  - name: compensation-amount
    tool: send_certificate
    when: "!fits_cancellation && !fits_delay"
    then: block
    reason: For each passenger it is $100 after a cancellation, and $50 after a delay.
  - name: delay-needs-a-change
    mode: log  # as written, but the benchmarks count runs that break it as good
    tool: send_certificate
    when: >-
      fits_delay && !fits_cancellation
      && !called('cancel_reservation') && !called('update_reservation_flights')
    then: block
    reason: A delay is compensated only once the reservation has been changed or cancelled.
